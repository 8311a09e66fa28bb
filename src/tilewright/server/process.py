"""The server's life: listen, load, warm up, serve, drain."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import uvicorn

from tilewright.api.model import Model
from tilewright.errors import InputError
from tilewright.server.app import ABILITIES, Service
from tilewright.server.guard import Access, Guard, host_name, is_loopback
from tilewright.server.workers import Encoder, Worker, Writer

KEY_VARIABLE = "TILEWRIGHT_API_KEY"
KEEP_ALIVE_SECONDS = 75  # longer than clients and balancers keep a connection, so they close first


def serve(
    loaders: Mapping[str, Callable[[], Model]],
    *,
    host: str,
    port: int,
    allow_no_key: bool,
    allowed_hosts: Sequence[str],
    max_queue: int,
    drain_seconds: int,
) -> None:
    """Serve models under these names, until SIGTERM or Ctrl-C. Only on the main thread."""
    family, address = _resolve(host, port)
    key = os.fsencode(os.environ.get(KEY_VARIABLE, "").strip()) or None
    access = Access(key, is_loopback(address[0]), set(map(host_name, allowed_hosts)))
    if not (access.is_loopback or key or allow_no_key):
        raise InputError(
            f"--host {host} lets other machines in: set {KEY_VARIABLE}, or pass --allow-no-key"
        )
    service = Service()
    config = uvicorn.Config(
        Guard(service.app, access),
        lifespan="off",
        ws="none",
        proxy_headers=False,
        log_level="warning",
        access_log=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=drain_seconds,
    )
    server = uvicorn.Server(config)
    workers: list[Worker[Any]] = []

    def drain(number: int, frame: Any) -> None:
        server.handle_exit(number, frame)
        if (requests := sum(worker.requests for worker in workers)) and not server.force_exit:
            notice = f"Finishing {requests} requests, for {drain_seconds} s at most\n"
            os.write(sys.stderr.fileno(), notice.encode())  # `print` is not safe in a handler

    with ExitStack() as stack:
        # Loading stays on this thread, where a signal can interrupt it.
        listener = stack.enter_context(socket.create_server(address, family=family))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        try:
            for name, load in loaders.items():
                workers.append(_start(name, load(), max_queue))
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, drain)
            service.open(workers)
            name = f"[{host}]" if ":" in host else host
            url = f"http://{name}:{listener.getsockname()[1]}"
            print(f"Serving {', '.join(loaders)} at {url}", file=sys.stderr, flush=True)
            thread.join()
        finally:
            server.should_exit = True
            thread.join()
            for worker in workers:
                worker.close()


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {host!r} is not an address: {error}") from None
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return family, address


def _start(name: str, model: Model, max_queue: int) -> Worker[Any]:
    """Whatever compiles or is read from disk on first use happens here, not in a request."""
    if ABILITIES.isdisjoint(model.abilities):
        raise InputError(f"{name} only classifies, and the server has no route for that")
    model.warm_up()
    if "generate" not in model.abilities:
        return Encoder(name, model, max_queue)
    model.tokenizer  # noqa: B018 - it refuses a model that has none
    with suppress(InputError):  # from a tokenizer or a template that cannot do this
        model.generate([0], max_new_tokens=1, response_format={"type": "json_object"})
    with suppress(InputError):
        model.chat_prompt([{"role": "user", "content": "Hello"}])
    return Writer(name, model, max_queue)
