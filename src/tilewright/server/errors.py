"""Bodies, events and failures, in the shapes that OpenAI's clients read."""

import logging
import traceback
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response

from tilewright.engine.engine import ContextError
from tilewright.errors import InputError, ModelError, TilewrightError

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
    def of(cls, error: BaseException, is_running: bool = False) -> Refusal:
        """Until a request runs, a model's error is its chat template's, on these messages."""
        if isinstance(error, Refusal):
            return error
        if isinstance(error, InputError) or (isinstance(error, ModelError) and not is_running):
            code = "context_length_exceeded" if isinstance(error, ContextError) else None
            return cls(400, str(error), code=code)
        # Another library's message may quote a prompt, so only its type and place are given.
        cause = str(error) if isinstance(error, TilewrightError) else type(error).__name__
        _log.error("%s\n%s", cause, "".join(traceback.format_tb(error.__traceback__)))
        return cls(500, f"the server failed: {cause}")

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Response:
        return json_response(self.body(), self.status)


def event(data: object) -> bytes:
    # Some clients split lines at U+2028 and its kin, which only an escape gets past them.
    return b"data: %b\n\n" % to_json(data, ensure_ascii=True, inf_nan_mode="null")


def json_response(body: object, status: int = 200) -> Response:
    content = to_json(body, inf_nan_mode="null")
    return Response(content, status, _HEADERS.get(status), "application/json")
