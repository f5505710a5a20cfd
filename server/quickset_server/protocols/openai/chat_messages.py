"""The messages of a chat request."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, ValidationInfo, model_validator

from ...chat.conversation import Json, call, decoded, message
from ...chat.images import UNSEEN
from ...http.bodies import Schema
from ..parameters import MAX_TOOLS
from ..turns import text_of

TEXTS = "text", "refusal", "input_text", "output_text"


def _text(parts: Any, info: ValidationInfo) -> Any:
    return text_of(parts, TEXTS, UNSEEN if info.data.get("role") == "tool" else None)


class Called(Schema):
    name: str
    arguments: str | Json = ""  # of a function
    input: str = ""  # of a custom tool


class ToolCall(Schema):
    id: str = ""
    type: Literal["function", "custom"] = "function"
    function: Called = Field(validation_alias=AliasChoices("function", "custom"))

    def for_template(self) -> Json:
        made = self.function
        given = decoded(made.arguments) if self.type == "function" else {"input": made.input}
        return call(self.id, made.name, given)


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_text)] = ""
    name: str = ""
    refusal: str = ""
    reasoning_content: str = Field(
        "", validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: Annotated[list[ToolCall], Field(max_length=MAX_TOOLS)] = Field([])
    tool_call_id: str = ""
    prefix: bool = Field(False, validation_alias=AliasChoices("prefix", "partial"))  # to continue
    audio: None = None
    function_call: None = None

    @model_validator(mode="after")
    def _fits_role(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only an assistant message can have tool_calls")
        return self

    def for_template(self) -> Json:
        return message(
            "system" if self.role == "developer" else self.role,
            self.content or self.refusal,
            name=self.name,
            reasoning_content=self.reasoning_content,
            tool_calls=[made.for_template() for made in self.tool_calls],
            tool_call_id=self.tool_call_id,
        )
