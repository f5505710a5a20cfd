"""What a protocol asks for, in no protocol's own terms."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from pydantic_core import from_json

from quickset_engine.api import RequestError, Sampling

from .privacy import Privacy

Json = dict[str, Any]
Prompt = str | list[int]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Json  # a JSON schema
    strict: bool = False

    def for_template(self) -> Json:
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": fields}


@dataclass(frozen=True, kw_only=True)
class Chat:
    """Messages have the form that chat templates take: see `message` and `call`."""

    messages: Sequence[Json]
    tools: Sequence[Tool] = ()
    allowed_tools: Sequence[str] | None = None  # None: all
    must_call: bool = False
    parallel_calls: bool = True
    schema: Json | None = None  # that an answer has to match
    effort: str | None = None  # "none" turns thinking off, and None leaves it to the template
    template_options: Mapping[str, Any] = field(default_factory=dict)
    prediction: str = ""
    continues: bool = False  # the reply goes on from the last message, which is the assistant's
    schema_is_strict: bool = False  # its objects then have only the listed properties
    grammar: str | None = None  # in place of a schema: a whole one, in llguidance's Lark

    def __post_init__(self) -> None:
        names = {tool.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise RequestError("two tools have the same name", "tools")
        if unknown := set(self.allowed_tools or ()) - names:
            raise RequestError(
                f"tool_choice names {min(unknown)}, which is not among the tools", "tool_choice"
            )
        if (self.must_call or self.allowed_tools is not None) and not self.callable_tools:
            raise RequestError("tool_choice needs at least one tool", "tool_choice")

    @property
    def callable_tools(self) -> list[Tool]:
        allowed = self.allowed_tools
        return [tool for tool in self.tools if allowed is None or tool.name in allowed]

    @property
    def limits_answer(self) -> bool:
        return self.schema is not None or bool(self.grammar)

    @property
    def is_enforced(self) -> bool:
        """Whether a grammar was asked for. Calls get one in any case, where that can be done."""
        limited = self.must_call or self.allowed_tools is not None or not self.parallel_calls
        return self.limits_answer or any(limited or tool.strict for tool in self.tools)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What chats and plain completions have in common."""

    name: str  # for the log
    arrival: float
    sampling: Sampling
    stated: Collection[str] = ()  # the fields of `sampling` that the request has set
    choices: int = 1  # per prompt
    max_tokens: int | None = None  # 0 only reads the prompt
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to list
    trace: bool = False
    progress: bool = False
    note: str = ""  # for the log
    min_tokens: int = 0
    stop_tokens: Sequence[int] = ()
    thought_budget: int | None = None  # in tokens
    lora: Mapping[int, float] = field(default_factory=dict)  # scales, by the adapters' numbers
    privacy: Privacy = field(default_factory=Privacy)


def message(role: str, content: str, **others: Any) -> Json:
    """Others are `name`, `reasoning_content`, `tool_calls` and `tool_call_id`.

    Templates ask whether a key is there, so empty ones are left out.
    """
    return {"role": role, "content": content} | {key: v for key, v in others.items() if v}


def system_texts(messages: Sequence[Json]) -> list[str]:
    """Of the system messages that open a conversation."""
    return [turn["content"] for turn in takewhile(lambda m: m["role"] == "system", messages)]


def decoded(arguments: str | Json) -> Json:
    """Templates want a mapping. Text that is none, as from a call that was cut off, is kept."""
    value = arguments or {}
    if isinstance(value, str):
        with suppress(ValueError):
            value = from_json(value, allow_inf_nan=False)
    return value if isinstance(value, dict) else {"arguments": arguments}


def call(call_id: str, name: str, arguments: Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
