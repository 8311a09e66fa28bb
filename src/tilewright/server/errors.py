"""Failures, in the shape that OpenAI's clients read."""

import logging
import traceback
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response

from tilewright.engine.engine import ContextError
from tilewright.errors import TilewrightError

_log = logging.getLogger("tilewright.server")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "5"},
}


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, TilewrightError):
            code = "context_length_exceeded" if isinstance(error, ContextError) else None
            return cls(400, str(error), code=code)
        # An exception's message may quote a prompt, so only its type and place are logged.
        place = "".join(traceback.format_tb(error.__traceback__))
        _log.error("a request failed with %s\n%s", type(error).__name__, place)
        return cls(500, f"the server failed with {type(error).__name__}")

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Response:
        return json_response(self.body(), self.status)


def json_response(body: object, status: int = 200) -> Response:
    content = to_json(body, inf_nan_mode="null")
    return Response(content, status, _HEADERS.get(status), "application/json")
