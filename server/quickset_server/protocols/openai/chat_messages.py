"""The messages of a chat request."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, ValidationInfo, model_validator

from ...chat.attachments import attached
from ...chat.conversation import Json, call, decoded, message
from ...http.bodies import Schema
from ..parameters import MAX_TOOLS
from ..turns import text_of

TEXTS = "text", "refusal", "input_text", "output_text"
THOUGHTS = "thinking", "redacted_thinking", "reasoning"


def _text(parts: Any, info: ValidationInfo) -> Any:
    return text_of(parts, TEXTS, is_result=info.data.get("role") == "tool")


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in THOUGHTS


def _thought(part: Json) -> str:
    """Anthropic's clients give a string, Mistral's a list of parts, and others a `text`."""
    if not isinstance(text := text_of(part.get("thinking") or part.get("text") or "", TEXTS), str):
        raise ValueError("a thinking part needs a string in `thinking`")
    return text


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
        "", validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking")
    )
    images: list[str] = Field([])  # as Ollama takes them
    tool_calls: Annotated[list[ToolCall], Field(max_length=MAX_TOOLS)] = Field([])
    tool_call_id: str = ""
    prefix: bool = Field(False, validation_alias=AliasChoices("prefix", "partial"))  # to continue
    audio: None = None
    function_call: None = None

    @model_validator(mode="before")
    @classmethod
    def _lift_thoughts(cls, fields: Any) -> Any:
        match fields:
            case {"role": "assistant", "content": list(parts)} if any(map(_is_thought, parts)):
                thought = "\n\n".join(filter(None, map(_thought, filter(_is_thought, parts))))
                return fields | {
                    "content": [part for part in parts if not _is_thought(part)],
                    "reasoning_content": thought or fields.get("reasoning_content") or "",
                }
        return fields

    @model_validator(mode="after")
    def _fits_role(self) -> Self:
        has_content = "content" in self.model_fields_set or self.images
        if self.role not in ("assistant", "tool") and not has_content:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only an assistant message can have tool_calls")
        return self

    def for_template(self) -> Json:
        pieces = [*map(attached, self.images), self.content or self.refusal]
        return message(
            "system" if self.role == "developer" else self.role,
            "\n".join(filter(None, pieces)),
            name=self.name,
            reasoning_content=self.reasoning_content,
            tool_calls=[made.for_template() for made in self.tool_calls],
            tool_call_id=self.tool_call_id,
        )
