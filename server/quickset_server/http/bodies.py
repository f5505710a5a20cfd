"""Reads a request's JSON body, whatever content type the client declared."""

import re
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator
from pydantic_core import CoreSchema, ErrorDetails, from_json
from starlette.requests import Request

from .errors import ApiError
from .limits import SMALL_BODY_BYTES, Totals, check_text_size, inner_texts
from .threads import is_heavy, off_loop

HIGH, LOW = r"\\u[dD][89abAB][0-9a-fA-F]{2}", r"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
# Short runs, because the GIL changes hands only between matches.
SURROGATES = re.compile(f"(?:{HIGH}(?:{LOW})?|{LOW}){{1,999}}+")


def _fail_fast(node: Any) -> None:
    """Have each list and mapping in a core schema stop at its first fault."""
    if isinstance(node, dict):
        if node.get("type") in ("list", "dict"):
            node["fail_fast"] = True
        node = [inner for key, inner in node.items() if key != "default"]
    if isinstance(node, list | tuple):
        for inner in node:
            _fail_fast(inner)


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

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        _fail_fast(schema := handler(source))
        return schema


Body = TypeVar("Body", bound=Schema)


async def receive_body(request: Request) -> bytearray:
    """The body's bytes, which are kept for `read_body`."""
    if not hasattr(request.state, "body"):
        request.state.body = await request.app.state.uploads.receive(request)
    return request.state.body  # type: ignore[no-any-return]


async def read_body(request: Request, schema: type[Body]) -> Body:
    body = await receive_body(request)
    del request.state.body
    is_heavy.set(len(body) > SMALL_BODY_BYTES)
    return await off_loop(_read, body, schema)


def read_query(request: Request, schema: type[Body]) -> Body:
    try:
        return schema.model_validate(dict(request.query_params), strict=False)
    except ValidationError as error:
        raise _explain(error.errors()[0]) from None


def _read(body: bytearray, schema: type[Body]) -> Body:
    totals = Totals()
    if is_large := len(body) > SMALL_BODY_BYTES:
        totals.add(body)
    try:
        fields = _parse(body.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ApiError(400, f"the body is not UTF-8: see byte {error.start}") from None
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    check_text_size(len(body), fields)
    for text in inner_texts(fields) if is_large else ():
        totals.add(text.encode())
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        raise _explain(error.errors()[0]) from None


def _parse(text: str) -> Any:
    """Half a surrogate pair, which a client leaves when it cuts a text, is read as U+FFFD."""
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError as error:
        if not re.search("surrogate|hex escape", str(error)):
            raise
    # With escaped backslashes spelled another way, every backslash that is left begins an escape.
    mended = SURROGATES.sub(_mended, text.replace("\\\\", "\\u005c"))
    return from_json(mended, allow_inf_nan=False)


def _mended(escapes: re.Match[str]) -> str:
    return bytes.fromhex(escapes[0].replace("\\u", "")).decode("utf-16-be", "replace")


def _explain(problem: ErrorDetails) -> ApiError:
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    param, cause = path[1:200], problem["msg"].removeprefix("Value error, ")
    return ApiError(400, f"{param}: {cause}" if param else cause, param=param or None)
