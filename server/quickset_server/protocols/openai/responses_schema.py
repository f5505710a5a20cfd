"""The body of a Responses request."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from quickset_engine import RequestError, Sampling

from ...chat.conversation import Chat, Json, Settings, call, decoded, message
from ...http.bodies import Schema
from ...http.errors import ApiError
from ..parameters import MAX_MESSAGES, MAX_TOOLS, Common
from ..turns import UNSEEN, text_of, turns
from .chat_schema import Effort, typed
from .responses_tools import AnyTool, Member, Named, Namespace, ToolChoice, full_name

STATELESS = "Quickset stores no responses, so send the whole conversation in `input`"
STATEFUL = "previous_response_id", "conversation", "prompt", "store", "background"
TEXTS = "input_text", "output_text", "refusal", "reasoning_text", "summary_text", "text"

Content = Annotated[str, BeforeValidator(lambda parts: text_of(parts, TEXTS))]


class Message(Schema):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def piece(self) -> Json:
        return message("system" if self.role == "developer" else self.role, self.content)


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
    arguments: str = ""
    input: str = ""

    def piece(self) -> Json:
        given = decoded(self.arguments) if self.type == "function_call" else {"input": self.input}
        return message("assistant", "", tool_calls=[call(self.call_id, self.full_name, given)])


class Output(Schema):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Annotated[str, BeforeValidator(lambda parts: text_of(parts, TEXTS, UNSEEN))]

    def piece(self) -> Json:
        return message("tool", self.output, tool_call_id=self.call_id)


def _item(item: Any) -> Any:
    """A message may leave out its type."""
    if not isinstance(item, dict):
        return item
    if item.get("type") == "item_reference":
        raise ValueError(f"an item_reference cannot be resolved: {STATELESS}")
    return item | {"type": item.get("type") or "message"}


def _items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


Item = Annotated[
    Message | Thought | Call | Output, Field(discriminator="type"), BeforeValidator(_item)
]


class Format(Schema):
    type: Literal["text", "json_object", "json_schema"]
    schema_: Json | None = Field(default=None, alias="schema")

    @property
    def enforced(self) -> Json | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.schema_ is None:
            raise RequestError("text.format needs the field schema", "text.format")
        return self.schema_


class TextOptions(Schema):
    format: Format = Format(type="text")
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(Schema):
    effort: Effort | None = None


class ResponseRequest(Common):
    unsupported = Common.unsupported | {"truncation": ("disabled",), "top_logprobs": (0,)}

    input: Annotated[
        list[Item], Field(min_length=1, max_length=MAX_MESSAGES), BeforeValidator(_items)
    ]
    instructions: str | None = None
    max_output_tokens: Annotated[int | None, Field(ge=1)] = None
    tools: Annotated[list[AnyTool], Field(max_length=MAX_TOOLS)] = Field([])
    tool_choice: Annotated[ToolChoice, BeforeValidator(typed)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[Literal["reasoning.encrypted_content"]] = Field([])  # thoughts come in the clear
    metadata: dict[str, str] = Field({})
    prompt_cache_key: str = ""  # every prefix is cached
    store: bool = False
    n: Literal[1] = 1

    @model_validator(mode="before")
    @classmethod
    def _refuse_state(cls, fields: Json) -> Json:
        if name := next(filter(fields.get, STATEFUL), None):
            raise ApiError(400, f"{name}: {STATELESS}", param=name, code="unsupported")
        return fields

    def members(self) -> list[tuple[str, Member]]:
        """Every tool that can be called, with its namespace."""
        members: list[tuple[str, Member]] = []
        for tool in self.tools:
            if isinstance(tool, Namespace):
                members += [(tool.name, member) for member in tool.members()]
            else:
                members.append(("", tool))
        if len(members) > MAX_TOOLS:
            raise RequestError(f"tools: there may be at most {MAX_TOOLS}", "tools")
        return members

    def chat(self) -> Chat:
        opening = [message("system", self.instructions)] if self.instructions else []
        tools = [tool.offered(full_name(space, tool.name)) for space, tool in self.members()]
        calling: Json = {"tools": tools, "parallel_calls": self.parallel_tool_calls}
        return Chat(
            messages=turns([*opening, *(item.piece() for item in self.input)]),
            schema=self.text.format.enforced,
            effort=self.reasoning.effort,
            **calling | self.tool_choice.limits(),
        )

    def settings(self, defaults: Sampling, arrival: float) -> Settings:
        return self._settings("resp", defaults, arrival=arrival, max_tokens=self.max_output_tokens)

    def echo(self) -> Json:
        """What a response repeats of its request."""
        plain = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "store"}
        given = self.model_dump(include={"tools", "text"}, exclude_unset=True, by_alias=True)
        fields: Json = {"tools": [], "tool_choice": self.tool_choice.echo()}
        return fields | given | self.model_dump(include={*plain, "reasoning"})
