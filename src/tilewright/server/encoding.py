"""/v1/embeddings, and Cohere's /v1/rerank."""

import asyncio
import base64
import uuid
from contextlib import ExitStack
from typing import Any

import numpy as np
from starlette.responses import Response

from tilewright.api.encoding import Work
from tilewright.api.pooling import Rows
from tilewright.api.scoring import sigmoid
from tilewright.errors import TextError
from tilewright.server import bodies
from tilewright.server.errors import Refusal, json_response
from tilewright.server.workers import Encoder, Reading

_FEW_TEXTS = 16  # whose reply takes less time to write than to hand to a thread


async def embed(body: bodies.Embedding, encoder: Encoder, cleanup: ExitStack) -> Response:
    texts = bodies.batch(body.input, "input", bodies.MAX_TEXTS)
    work = encoder.model.embedding_work(
        texts,
        body.prompt_name,
        truncate=body.truncate,
        normalize_embeddings=body.dimensions is not None,
        truncate_dim=body.dimensions,
        are_ids=isinstance(texts[0], list),
    )
    if (body.dimensions or 0) > work.width:
        message = f"dimensions is {body.dimensions}, but {encoder.name} has {work.width}"
        raise Refusal(400, message, "dimensions")
    vectors, tokens = await _results(work, len(texts), encoder, cleanup, "input")

    def encoded(vector: Rows) -> Any:
        if body.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()

    def respond() -> Response:
        data = [
            {"object": "embedding", "index": index, "embedding": encoded(vector)}
            for index, vector in enumerate(vectors)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_response(
            {"object": "list", "data": data, "model": encoder.name, "usage": usage}
        )

    return respond() if len(texts) <= _FEW_TEXTS else await asyncio.to_thread(respond)


async def rerank(body: bodies.Rerank, encoder: Encoder, cleanup: ExitStack) -> Response:
    texts = [each.get("text") if isinstance(each, dict) else each for each in body.documents]
    model = encoder.model
    work = model.ranking_work(body.query, texts, truncate=body.truncate)
    logits, tokens = await _results(work, len(texts), encoder, cleanup, "documents")
    logits = logits[:, 0]
    scores = (logits if body.raw_scores else sigmoid(logits)).tolist()
    results = []
    for index in np.argsort(-logits, kind="stable")[: body.top_n].tolist():
        results.append({"index": index, "relevance_score": scores[index]})
        if body.return_documents:
            document = body.documents[index]
            results[-1]["document"] = document if isinstance(document, dict) else {"text": document}
    meta: dict[str, Any] = {"api_version": {"version": "1"}, "tokens": {"input_tokens": tokens}}
    if work.cut:
        meta["warnings"] = [model.describe_cuts(work.cut, len(texts))]
    return json_response({"id": str(uuid.uuid4()), "results": results, "meta": meta})


async def _results(
    work: Work, count: int, encoder: Encoder, cleanup: ExitStack, name: str
) -> tuple[Rows, int]:
    """A row for each text, and the tokens that they took."""
    job = Reading(work, count)
    cleanup.enter_context(encoder.running(job))
    results, done, tokens = np.empty((count, work.width), np.float32), 0, 0
    try:
        while done < count:
            rows, step_tokens = await job.next_event()
            results[done : done + len(rows)] = rows
            done, tokens = done + len(rows), tokens + step_tokens
    except TextError as error:
        raise Refusal(400, f"{name}[{error.index}]: {error.problem}", name) from None
    return results, tokens
