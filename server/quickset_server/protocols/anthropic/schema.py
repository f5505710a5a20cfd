"""The bodies of requests for a message and for a count of tokens."""

import re
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from quickset_engine.api import RequestError, Sampling

from ...chat.conversation import Chat, Json, Settings, Tool, call, message
from ...http.bodies import Schema
from ..client_tools import ANTHROPIC
from ..parameters import MAX_MESSAGES, MAX_TOOLS, Common, JsonSchema, Stops, Thinking, ToolName
from ..turns import media_text, record, text_of, turns

SERVER_TOOL = re.compile(r"\w+_tool_(use|result)")


class TextBlock(Schema):
    type: Literal["text"]
    text: str

    def piece(self, role: str) -> Json:
        return message(role, self.text)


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
    """Turn each of the other kinds of block into a block of text."""
    match block:
        case {"type": "compaction"}:  # a summary that stands for the turns before it
            text = block.get("content") or ""
        case {"type": "fallback"}:  # it only tells where another model took over
            text = ""
        case {"type": str(kind)}:
            text = record(block) if SERVER_TOOL.fullmatch(kind) else media_text(block)
        case _:
            text = None
    return block if text is None else {"type": "text", "text": text}


def _result_text(parts: Any) -> Any:
    return text_of(parts, ["text"], is_result=True)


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
    TextBlock | ThinkingBlock | ToolUse | ToolResult,
    Field(discriminator="type"),
    BeforeValidator(_readable),
]


class Message(Schema):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], BeforeValidator(_blocks)]
    clear_at: Literal["never", "next_user_message"] = "never"


class ClientTool(Schema):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: Json
    input_examples: list[Json] = Field([])
    strict: bool = False

    def offered(self) -> Tool:
        examples = [f"Example input: {record(example)}" for example in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples]))
        return Tool(self.name, description, self.input_schema, self.strict)


def _described(tool: Any) -> Any:
    """Give a tool that is named by its type, such as bash_20250124, its description and schema."""
    if not (isinstance(tool, dict) and isinstance(kind := tool.get("type"), str)):
        return tool
    if not (known := ANTHROPIC.get(kind) or ANTHROPIC.get(kind.rpartition("_")[0])):
        if kind != "custom":
            raise ValueError(f"there is no built-in {kind:.50} tool here")
        return tool
    description, schema = known
    if width := tool.get("display_width_px"):
        description += f" The screen has {width} by {tool.get('display_height_px')} pixels."
    return tool | {"type": "custom", "description": description, "input_schema": schema}


AnyTool = Annotated[ClientTool, BeforeValidator(_described)]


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
    tools: Annotated[list[AnyTool], Field(max_length=MAX_TOOLS)] = Field([])
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()

    def chat(self) -> Chat:
        pieces = [block.piece("system") for block in self.system]
        pieces += [block.piece(turn.role) for turn in self._shown() for block in turn.content]
        messages = [turn for turn in turns(pieces) if turn != message("system", "")]
        if not messages:
            raise RequestError("messages: none has any content", "messages")
        tools = [tool.offered() for tool in self.tools]
        choice, output = self.tool_choice, self.output_config
        return Chat(
            messages=messages,
            tools=[] if choice.type == "none" else tools,
            allowed_tools=[choice.name] if choice.type == "tool" else None,
            must_call=choice.type in ("any", "tool"),
            parallel_calls=choice.type != "tool" and not choice.disable_parallel_tool_use,
            schema=output.format.schema_ if output.format else None,
            schema_is_strict=True,
            effort=self._thinking_effort(),
            template_options=self.chat_template_kwargs,
            continues=messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
        )

    def _shown(self) -> list[Message]:
        """A system message may ask to be shown only until the user's next message."""
        spoke = max((i for i, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        return [m for i, m in enumerate(self.messages) if m.clear_at == "never" or i >= spoke]

    def _thinking_effort(self) -> str | None:
        """Thinking is off unless the request asks for it, or leaves it to the template."""
        if "thinking" in self.model_fields_set:
            is_off = self.thinking.type == "disabled"
            return self._effort("none" if is_off else self.output_config.effort)
        is_left = any(re.search("think|reason", name) for name in self.chat_template_kwargs)
        return self._effort(None) or (None if is_left else "none")


class MessageRequest(CountRequest):
    max_tokens: Annotated[int, Field(ge=0)]  # 0 only fills the cache
    stop: Stops = Field([], validation_alias=AliasChoices("stop_sequences", "stop"))
    n: Literal[1] = 1
    metadata: Json = Field({})
    cache_control: Json = Field({})  # every prefix is cached

    def settings(self, defaults: Sampling, arrival: float) -> Settings:
        budget = self.thinking.budget_tokens
        return self._settings("msg_", defaults, budget, arrival=arrival, max_tokens=self.max_tokens)
