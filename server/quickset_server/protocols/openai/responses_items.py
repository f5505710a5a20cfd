"""The items of a conversation in the Responses protocol."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ...chat.conversation import Json, call, decoded, message
from ...http.bodies import Schema
from ..turns import record, text_of
from .responses_tools import BUILT_IN_CALLS, AnyTools, Named

BUILT_IN = re.compile(r"(?!function_|custom_tool_)\w+_(call|(output))")
TEXTS = "input_text", "output_text", "refusal", "reasoning_text", "summary_text", "text"

Content = Annotated[str, BeforeValidator(lambda parts: text_of(parts, TEXTS))]


class Message(Schema):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    name: str = ""

    def piece(self) -> Json:
        role = "system" if self.role == "developer" else self.role
        return message(role, self.content, name=self.name)


class Thought(Schema):
    type: Literal["reasoning"]
    content: Content = ""
    summary: Content = ""

    def piece(self) -> Json:
        return message("assistant", "", reasoning_content=self.content or self.summary)


class Call(Named):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    arguments: str | Json = ""
    input: str = ""

    def piece(self) -> Json:
        given = decoded(self.arguments) if self.type == "function_call" else {"input": self.input}
        return message("assistant", "", tool_calls=[call(self.call_id, self.full_name, given)])


class Output(Schema):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Annotated[str, BeforeValidator(lambda parts: text_of(parts, TEXTS, is_result=True))] = (
        ""
    )
    tools: AnyTools = Field([])  # that a search has found

    def piece(self) -> Json:
        return message("tool", self.output, tool_call_id=self.call_id)


class MoreTools(Schema):
    """Tools that join those of the request."""

    type: Literal["additional_tools"]
    tools: AnyTools


class Reference(Schema):
    type: Literal["item_reference"]
    id: str


def _as_function(kind: str, item: Json) -> Json:
    """The model knows the built-in tools that a client runs as functions."""
    if kind in BUILT_IN_CALLS:
        name, arguments = kind.removesuffix("_call"), item.get(BUILT_IN_CALLS[kind][0])
        return item | {"type": "function_call", "name": name, "arguments": arguments}
    if kind == "tool_search_output":
        output = "The tools that were found can now be called."
    elif kind.removesuffix("_output") in BUILT_IN_CALLS:
        output = item.get("output") or item.get("status") or ""
    else:
        return item
    call_id = item.get("call_id") or item.get("id")
    return item | {"type": "function_call_output", "call_id": call_id, "output": output}


def _typed(item: Any) -> Any:
    """Messages and references may leave out their type."""
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} else "message")
    if item.get("call_id") or kind == "local_shell_call_output":
        item = _as_function(str(kind), item | {"type": kind})
        kind = item["type"]
    if built_in := BUILT_IN.fullmatch(str(kind)):
        role = "user" if built_in[2] else "assistant"
        return {"type": "message", "role": role, "content": record(item)}
    return item | {"type": kind}


Item = Annotated[
    Message | Thought | Call | Output | MoreTools | Reference,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]
