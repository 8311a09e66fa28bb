"""The routes, and which model answers each."""

import base64
import hashlib
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from importlib import resources
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse

from tilewright.server import bodies, encoding
from tilewright.server.chat import ChatReply
from tilewright.server.completions import CompletionReply
from tilewright.server.errors import Refusal, json_response
from tilewright.server.metrics import Metrics
from tilewright.server.workers import Worker

_Answer = Callable[[Any, Any, ExitStack], Awaitable[Response]]
_ROUTES: dict[str, tuple[str, type[bodies.Body], _Answer]] = {
    "/v1/chat/completions": ("chat", bodies.Chat, ChatReply.answer),
    "/v1/completions": ("generate", bodies.Completion, CompletionReply.answer),
    "/v1/embeddings": ("embed", bodies.Embedding, encoding.embed),
    "/v1/rerank": ("rerank", bodies.Rerank, encoding.rerank),
    "/v2/rerank": ("rerank", bodies.Rerank, encoding.rerank),
}
ABILITIES = {ability for ability, _, _ in _ROUTES.values()}


class Service:
    """It answers 503 until it is given its workers."""

    def __init__(self) -> None:
        self._workers: dict[str, Worker[Any]] = {}
        self._metrics, self._started = Metrics(), int(time.time())
        # FastAPI's own pages would load scripts from elsewhere.
        self.app = app = FastAPI(openapi_url=None)
        for path, route in _ROUTES.items():
            app.add_route(path, self._posting(*route), ["POST"])
        app.add_route("/v1/models", self._models)
        app.add_route("/v1/models/{name:path}", self._model)
        app.add_route("/health", self._health)
        app.add_route("/metrics", self._report)
        app.add_route("/", _page)
        app.add_exception_handler(Refusal, _refuse)
        app.add_exception_handler(HTTPException, _refuse)

    def open(self, workers: Sequence[Worker[Any]]) -> None:
        self._metrics.watch(workers)
        self._workers = {worker.name: worker for worker in workers}

    def _posting(
        self, ability: str, body_type: type[bodies.Body], answer: _Answer
    ) -> Callable[[Request], Awaitable[Response]]:
        async def route(request: Request) -> Response:
            try:
                body, cleanup = body_type.parse(request.state.body), request.state.cleanup
                worker = self._choose(body.model, ability)
                cleanup.enter_context(worker.place())
                response = await answer(body, worker, cleanup)
            except Exception as error:
                response = Refusal.of(error).response()
            self._metrics.responses.labels(response.status_code).inc()
            return response

        return route

    def _loaded(self) -> dict[str, Worker[Any]]:
        if not self._workers:
            raise Refusal(503, "the models are still loading", code="loading")
        return self._workers

    def _named(self, name: str) -> Worker[Any]:
        workers = self._loaded()
        if name not in workers:
            message = f"the model {name[:200]!r} is not served here; there is {', '.join(workers)}"
            raise Refusal(404, message, "model", "model_not_found")
        return workers[name]

    def _choose(self, name: str | None, ability: str) -> Worker[Any]:
        """With no name, the only model that can do this."""
        if not name:
            able = [w for w in self._loaded().values() if ability in w.model.abilities]
            if len(able) != 1:
                raise Refusal(400, f"model is required: {len(able)} here can {ability}", "model")
            return able[0]
        worker = self._named(name)
        if ability not in worker.model.abilities:
            paths = [path for path, route in _ROUTES.items() if route[0] in worker.model.abilities]
            lacks = " has no chat template, and" * (
                ability == "chat" and "/v1/completions" in paths
            )
            raise Refusal(400, f"{name}{lacks} answers only at {', '.join(paths)}", "model")
        return worker

    def _card(self, worker: Worker[Any]) -> dict[str, Any]:
        return {
            "id": worker.name,
            "object": "model",
            "created": self._started,
            "owned_by": "tilewright",
            "max_model_len": worker.model.max_context,
            "abilities": sorted(ABILITIES.intersection(worker.model.abilities)),
        }

    async def _models(self, request: Request) -> Response:
        return json_response(
            {"object": "list", "data": [*map(self._card, self._loaded().values())]}
        )

    async def _model(self, request: Request) -> Response:
        return json_response(self._card(self._named(request.path_params["name"])))

    async def _health(self, request: Request) -> Response:
        self._loaded()
        for worker in self._workers.values():
            if worker.model.ranks and worker.model.ranks.failure:
                raise Refusal(503, worker.model.ranks.failure)
        return json_response({"status": "ok"})

    async def _report(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.scope['path'][:200]}: {error.detail}"
        error = Refusal(error.status_code, message)
    return Refusal.of(error).response()


async def _page(request: Request) -> Response:
    """Its policy lets nothing run or load but its own script and style."""
    page = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    policy = ["default-src 'none'", "connect-src 'self'", "frame-ancestors 'none'", "img-src data:"]
    for tag, content in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
        policy.append(f"{tag}-src 'sha256-{digest}'")
    return HTMLResponse(page, headers={"content-security-policy": "; ".join(policy)})
