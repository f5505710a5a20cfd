"""The bodies of requests for a message and for a count of tokens."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from quickset_engine.api import RequestError, Sampling

from ...chat.conversation import Chat, Json, Settings, Tool, call, message
from ...chat.images import UNSEEN, UNSEEN_ATTACHMENT
from ...http.bodies import Schema
from ..parameters import MAX_MESSAGES, MAX_TOOLS, Common, JsonSchema, Stop, Thinking, ToolName
from ..turns import image_text, record, text_of, turns

# Claude Code opens its system prompt with this. It differs between requests and is not meant for
# the model, and with it no prompt would share a prefix with an earlier one.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*", re.IGNORECASE)
SERVER_TOOL = re.compile(r"\w+_tool_(use|result)")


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


def _readable(block: Any) -> Any:
    """The other kinds of block, as text."""
    match block:
        case {"type": "document", "source": {"type": "text", "data": body}}:
            text = _titled(block, body)
        case {"type": "document", "source": {"type": "content", "content": body}}:
            text = _titled(block, text_of(body, ["text"]))
        case {"type": "search_result", "content": body}:
            text = _titled(block, text_of(body, ["text"]))
        case {"type": str(kind)} if SERVER_TOOL.fullmatch(kind):
            text = record(block)
        case _:
            return block
    return {"type": "text", "text": text}


def _titled(block: Json, body: Any) -> str:
    heads = [block.get(name) for name in ("title", "source", "context")]
    return "\n".join([*(head for head in heads if isinstance(head, str)), str(body)])


def _result_text(parts: Any) -> Any:
    return text_of([*map(_readable, parts)], ["text"], UNSEEN) if isinstance(parts, list) else parts


class Attachment(Schema):
    type: Literal["image", "document"]

    def piece(self, role: str) -> Json:
        is_image = self.type == "image"
        return message(role, image_text(self.model_extra or {}) if is_image else UNSEEN_ATTACHMENT)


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


Block = Annotated[
    TextBlock | ThinkingBlock | Attachment | ToolUse | ToolResult,
    Field(discriminator="type"),
    BeforeValidator(_readable),
]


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
        if not messages:
            raise RequestError("messages: none has any content", "messages")
        tools = [Tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools]
        choice, output = self.tool_choice, self.output_config
        effort = "none" if self.thinking.type == "disabled" else output.effort
        is_left_to_template = "thinking" not in self.model_fields_set and any(
            re.search("think|reason", name) for name in self.chat_template_kwargs
        )
        return Chat(
            messages=messages,
            tools=[] if choice.type == "none" else tools,
            allowed_tools=[choice.name] if choice.type == "tool" else None,
            must_call=choice.type in ("any", "tool"),
            parallel_calls=choice.type != "tool" and not choice.disable_parallel_tool_use,
            schema=output.format.schema_ if output.format else None,
            schema_is_strict=True,
            effort=None if is_left_to_template else effort,
            template_options=self.chat_template_kwargs,
            continues=messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
        )


class MessageRequest(CountRequest):
    max_tokens: Annotated[int, Field(ge=1)]
    stop: Annotated[list[Stop], Field(max_length=64)] = Field([], alias="stop_sequences")
    n: Literal[1] = 1
    metadata: Json = Field({})
    cache_control: Json = Field({})  # every prefix is cached

    def settings(self, defaults: Sampling, arrival: float) -> Settings:
        budget = self.thinking.budget_tokens
        return self._settings("msg_", defaults, budget, arrival=arrival, max_tokens=self.max_tokens)
