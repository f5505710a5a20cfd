"""The body of a Responses request."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from quickset_engine.api import RequestError, Sampling

from ...chat.conversation import Chat, Json, Settings, message
from ...http.bodies import Schema
from ...http.errors import ApiError
from ..parameters import MAX_MESSAGES, MAX_TOOLS, Common, Effort, MaxTokens
from ..turns import turns
from .chat_tools import typed
from .formats import DescribedFormat
from .responses_items import Item, MoreTools, Output, Reference
from .responses_tools import AnyTools, Member, Namespace, ToolChoice, full_name


def _items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class TextOptions(Schema):
    format: DescribedFormat = DescribedFormat(type="text")


class ReasoningOptions(Schema):
    effort: Effort | None = None


class CacheOptions(Schema):
    prewarm: bool = False  # read the prompt, and write nothing


class ResponseRequest(Common):
    unsupported = Common.unsupported | {
        "background": (False,),
        "conversation": (),
        "prompt": (),
    }

    input: Annotated[list[Item], Field(max_length=MAX_MESSAGES), BeforeValidator(_items)] = Field(
        []
    )
    input_as_sent: Annotated[Any, BeforeValidator(_items)] = Field([], validation_alias="input")
    previous_response_id: str | None = None
    instructions: str | None = None
    max_output_tokens: MaxTokens = Field(
        None, validation_alias=AliasChoices("max_output_tokens", "max_tokens")
    )
    tools: AnyTools = Field([])
    tool_choice: Annotated[ToolChoice, BeforeValidator(typed)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = Field([])  # thoughts come in the clear, and no built-in tool runs
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, str] = Field({})
    prompt_cache_key: str = ""  # every prefix is cached
    prompt_cache_options: CacheOptions = CacheOptions()
    store: bool = True
    n: Literal[1] = 1

    def members(self) -> list[tuple[str, Member]]:
        """Every tool that can be called, with its namespace."""
        members: list[tuple[str, Member]] = []
        added = [
            tool
            for item in self.input
            if isinstance(item, MoreTools | Output)
            for tool in item.tools
        ]
        # An item comes again in every request, and may restate a tool.
        restated = {tool.name: tool for tool in added}
        for tool in [*(t for t in self.tools if t.name not in restated), *restated.values()]:
            if isinstance(tool, Namespace):
                members += [(tool.name, member) for member in tool.members()]
            else:
                members.append(("", tool))
        if len(members) > MAX_TOOLS:
            raise RequestError(f"tools: there may be at most {MAX_TOOLS}", "tools")
        return members

    def chat(self) -> Chat:
        if "message.output_text.logprobs" in self.include:
            raise ApiError(400, "logprobs are not supported", param="include", code="unsupported")
        pieces = [i.piece() for i in self.input if not isinstance(i, MoreTools | Reference)]
        opening = [message("system", self.instructions)] if self.instructions else []
        if not (pieces and (messages := turns([*opening, *pieces]))):
            raise RequestError("input: it is missing or empty", "input")
        tools = [tool.offered(full_name(space, tool.name)) for space, tool in self.members()]
        calling: Json = {"tools": tools, "parallel_calls": self.parallel_tool_calls}
        return Chat(
            messages=messages,
            effort=self._effort(self.reasoning.effort),
            template_options=self.chat_template_kwargs,
            **calling | self.tool_choice.limits() | self.text.format.demand("text.format"),
        )

    def settings(self, defaults: Sampling, arrival: float) -> Settings:
        limit = 0 if self.prompt_cache_options.prewarm else self.max_output_tokens
        return self._settings("resp_", defaults, arrival=arrival, max_tokens=limit)

    def echo(self) -> Json:
        """What a response repeats of its request."""
        plain = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "store"}
        plain |= {"previous_response_id", "truncation"}
        given = self.model_dump(include={"tools", "text"}, exclude_unset=True, by_alias=True)
        fields: Json = {"tools": [], "tool_choice": self.tool_choice.echo()}
        return fields | given | self.model_dump(include={*plain, "reasoning"})
