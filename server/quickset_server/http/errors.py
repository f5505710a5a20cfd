"""Every way in which a request can fail, as one exception that any protocol can render."""

import logging
import re
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from quickset_engine.api import LoadError, RequestError

log = logging.getLogger(__name__)

RESPONSE_ID = re.compile(r"(_[0-9a-f]{8})[0-9a-f]{24,}")  # a whole one fetches its conversation
ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case RequestError():
                return cls(400, str(error), param=error.param, code=error.code)
            case LoadError():  # the official SDKs would repeat the request, and with it the load
                final = {"X-Should-Retry": "false"}
                return cls(500, str(error), code="model_load_failed", headers=final)
            case HTTPException():
                return cls(error.status_code, error.detail, headers=dict(error.headers or {}))
            case _:
                return cls(500, f"internal error ({type(error).__name__}); see the server's log")

    @classmethod
    def engine_failed(cls) -> "ApiError":
        return cls(500, "the engine failed on this request; see the server's log")

    def for_log(self) -> str:
        """A message about a body may quote it, so only its code and its top field are given."""
        if self.status != 400 and not self.param:
            return str(self)
        field = re.split(r"\W", self.param or "body")[0]
        return f"{self.code or 'invalid'} in {field}"

    def openai_body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(self.status, kind)
        # Some clients, such as litellm, know this one by OpenAI's words and not by its code.
        is_too_long = self.code == "context_length_exceeded"
        message = (
            f"This model's maximum context length is exceeded: {self}" if is_too_long else str(self)
        )
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def ollama_body(self) -> dict[str, Any]:
        return {"error": str(self)}

    def anthropic_body(self) -> dict[str, Any]:
        kind = ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        # There is no field for a code, so clients know this one by Anthropic's words for it.
        opening = "prompt is too long: " if self.code == "context_length_exceeded" else ""
        return {"type": "error", "error": {"type": kind, "message": f"{opening}{self}"}}


async def refuse(request: Request, cause: Exception) -> Response:
    error, path = ApiError.of(cause), request.scope["path"]
    shown = [RESPONSE_ID.sub(r"\1...", text) for text in (path, error.for_log())]
    log.warning("%s %.200r: %d %.300r", request.method, shown[0], error.status, shown[1])
    request.app.state.metrics.refusals.labels(error.status).inc()
    is_anthropic = path.startswith("/v1/messages") or (
        path.startswith("/v1/models") and "anthropic-version" in request.headers
    )
    body = error.anthropic_body() if is_anthropic else error.openai_body()
    body = error.ollama_body() if path.startswith("/api/") else body
    return JSONResponse(body, error.status, error.headers)
