"""The bodies of requests for a message and for a count of tokens."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from quickset_engine import RequestError, Sampling

from ...chat.conversation import Chat, Json, Settings, Tool, call, message
from ...http.bodies import Schema
from ..parameters import MAX_MESSAGES, MAX_TOOLS, Common, JsonSchema, Stop, ToolName
from ..turns import UNSEEN, text_of, turns

# Claude Code opens its system prompt with this. It differs between requests and is not meant for
# the model, and with it no prompt would share a prefix with an earlier one.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*", re.IGNORECASE)


class TextBlock(Schema):
    type: Literal["text"]
    text: str

    def piece(self, role: str) -> Json:
        return message(role, BILLING_LINE.sub("", self.text) if role == "system" else self.text)


class ThinkingBlock(Schema):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""

    def piece(self, role: str) -> Json:
        return message("assistant", "", reasoning_content=self.thinking)


class ToolUse(Schema):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json

    def piece(self, role: str) -> Json:
        return message("assistant", "", tool_calls=[call(self.id, self.name, self.input)])


def _result_text(parts: Any) -> Any:
    def readable(part: Any) -> Any:
        """A client's search of its own tools answers with references."""
        if isinstance(part, dict) and part.get("type") == "tool_reference":
            return {"type": "text", "text": f"You can now call {part.get('tool_name')}."}
        return part

    return text_of([*map(readable, parts)], ["text"], UNSEEN) if isinstance(parts, list) else parts


class ToolResult(Schema):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[str, BeforeValidator(_result_text)] = ""
    is_error: bool = False

    def piece(self, role: str) -> Json:
        text = f"Error: {self.content}" if self.is_error else self.content
        return message("tool", text, tool_call_id=self.tool_use_id)


def _blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Block = Annotated[TextBlock | ThinkingBlock | ToolUse | ToolResult, Field(discriminator="type")]


class Message(Schema):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], BeforeValidator(_blocks)]


class ClientTool(Schema):
    type: Literal["custom"] = "custom"  # the others run on Anthropic's servers, or have no schema
    name: ToolName
    description: str = ""
    input_schema: Json
    strict: bool = False


class ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Schema):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputConfig(Schema):
    effort: Literal["low", "medium", "high", "xhigh", "max"] = "medium"
    format: JsonSchema | None = None


class CountRequest(Common):
    unsupported = Common.unsupported | {"container": (), "mcp_servers": ([],), "output_format": ()}

    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: Annotated[list[TextBlock], BeforeValidator(_blocks)] = Field([])
    tools: Annotated[list[ClientTool], Field(max_length=MAX_TOOLS)] = Field([])
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()

    def chat(self) -> Chat:
        pieces = [block.piece("system") for block in self.system]
        pieces += [block.piece(turn.role) for turn in self.messages for block in turn.content]
        messages = [turn for turn in turns(pieces) if turn != message("system", "")]
        tools = [Tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools]
        choice, output = self.tool_choice, self.output_config
        return Chat(
            messages=messages,
            tools=[] if choice.type == "none" else tools,
            allowed_tools=[choice.name] if choice.type == "tool" else None,
            must_call=choice.type in ("any", "tool"),
            parallel_calls=choice.type != "tool" and not choice.disable_parallel_tool_use,
            schema=output.format.schema_ if output.format else None,
            effort="none" if self.thinking.type == "disabled" else output.effort,
            effort_is_binding=False,
        )


class MessageRequest(CountRequest):
    max_tokens: Annotated[int, Field(ge=1)]
    stop: Annotated[list[Stop], Field(max_length=64)] = Field([], alias="stop_sequences")
    n: Literal[1] = 1
    metadata: Json = Field({})
    cache_control: Json = Field({})  # every prefix is cached

    def settings(self, defaults: Sampling, arrival: float) -> Settings:
        if self.messages[-1].role == "assistant":
            problem = "the last message is the assistant's, and a reply cannot be prefilled"
            raise RequestError(f"messages: {problem}", "messages")
        return self._settings("msg", defaults, arrival=arrival, max_tokens=self.max_tokens)
