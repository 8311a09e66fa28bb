"""More clients than the queue takes, too few KV pages, and many who hang up."""

import asyncio
import base64
import json
import random
import time
from collections import Counter
from typing import Any

from .. import texts
from . import loads, servers
from .client import Connection, Json, Reply, clients

CLIENTS, QUEUE, KV_MEMORY = 64, 24, "64MiB"
SCHEMA = {
    "type": "object",
    "properties": {"topic": {"type": "string", "maxLength": 40}, "is_hard": {"type": "boolean"}},
}


def _cases(model: str, writer: Any, encoder: Any) -> list[tuple[str, Json, str]]:
    """Each is a path, a body, and what Python gives for that request alone."""
    cases, shared = [], loads.passage(model, random.Random(0), 150)
    for seed, body in enumerate(loads.mixed_bodies(model, 48, "overload")):
        prompt = shared * (seed % 3 == 0) + body["prompt"][:300]
        options: Json = {"temperature": seed % 2, "seed": seed}
        if seed % 8 == 1:
            options["response_format"] = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
        text = writer.generate(prompt, max_new_tokens=body["max_tokens"], **options).text
        body = {"prompt": prompt, "max_tokens": body["max_tokens"], **options}
        cases.append(("/v1/completions", body, text))
    for text in texts.sentences()[:8]:
        vector = base64.b64encode(encoder.embed(text).tobytes()).decode()
        cases.append(("/v1/embeddings", {"input": text, "encoding_format": "base64"}, vector))
    return cases


def _content(reply: Reply, is_stream: bool) -> str:
    if is_stream:
        return "".join(event["choices"][0]["text"] for event in reply.events())
    body = json.loads(reply.body)
    return str(body["choices"][0]["text"] if "choices" in body else body["data"][0]["embedding"])


def measure(model: str, writer: Any, encoder: Any, seconds: float) -> dict[str, Any]:
    cases, draw, counts = _cases(model, writer, encoder), random.Random(0), Counter[str]()
    resident: list[int] = []

    async def behave(connection: Connection) -> None:
        while (now := time.monotonic()) < started + seconds:
            if now >= started + seconds * (len(resident) + 0.95) / 10:
                resident.append(round(server.metric("process_resident_memory_bytes") / 2**20))
            path, body, expected = draw.choice(cases)
            is_stream, reply = "prompt" in body and draw.random() < 0.5, Reply()
            posting = connection.post(path, body | {"stream": is_stream or None}, reply)
            try:
                await asyncio.wait_for(posting, draw.choice([None, draw.expovariate(1 / 3)]))
            except TimeoutError:
                connection.close()
                counts["hung up"] += 1
                if is_stream and reply.status == 200:
                    counts["wrong"] += not expected.startswith(_content(reply, True))
                continue
            is_vector = reply.status == 200 and "input" in body
            counts["embedded" if is_vector else str(reply.status)] += 1
            if reply.status == 200:
                counts["wrong"] += _content(reply, is_stream) != expected
            else:
                await asyncio.sleep(draw.random())

    options = "--max-queue", QUEUE, "--kv-memory", KV_MEMORY
    with servers.tilewright([model, "minilm"], *options) as server, server.awake() as port:
        started = time.monotonic()
        clients(port, CLIENTS, behave)
        time.sleep(1)
        return {
            "seconds": seconds,
            "counts": dict(sorted(counts.items())),
            "resident": resident,
            "preemptions": server.metric("tilewright_preemptions_total"),
            "pages": server.metric("tilewright_kv_pages_in_use"),
        }
