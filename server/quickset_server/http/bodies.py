"""Reads a request's JSON body, whatever content type the client declared."""

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, from_json
from starlette.requests import ClientDisconnect, Request

from .errors import ApiError

MAX_BODY_BYTES = 16 << 20


class Schema(BaseModel):
    """Strict about types. Unknown fields are kept, so that the log can name them."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        """Null asks for the default."""
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


Body = TypeVar("Body", bound=Schema)


async def read_body(request: Request, schema: type[Body]) -> Body:
    try:
        fields = from_json((await _receive(request)).decode("utf-8-sig"), allow_inf_nan=False)
    except UnicodeDecodeError as error:
        raise ApiError(400, f"the body is not UTF-8: see byte {error.start}") from error
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        raise _explain(error.errors()[0]) from error


async def _receive(request: Request) -> bytearray:
    too_large = ApiError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect as error:
        raise ApiError(400, "the client left before sending the whole body") from error
    return body


def _explain(problem: ErrorDetails) -> ApiError:
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    param, cause = path[1:200], problem["msg"].removeprefix("Value error, ")
    return ApiError(400, f"{param}: {cause}" if param else cause, param=param or None)
