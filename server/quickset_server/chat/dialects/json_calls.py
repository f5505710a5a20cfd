"""The dialects that write a call as a JSON object with a name and arguments."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from pydantic_core import from_json

from ..conversation import Json, Tool, message, system_texts
from .dialect import Dialect
from .reader import Parse, Reader
from .rules import Rules, either

INSTRUCTIONS = """You can use these tools:
{tools}

To use one, reply in exactly this form, once for each call:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
If no tool is needed, answer as usual."""


class Hermes(Dialect):
    """Qwen 2.5 and 3, among many: <tool_call>{"name": ..., "arguments": {...}}</tool_call>"""

    def _call_rule(self, rules: Rules, tool: Tool) -> str:
        head = rules.literal(f'\n{{"name": "{tool.name}", "arguments": ')
        return " ".join([head, rules.json(tool.parameters), rules.literal(f"}}\n{self.closer}")])

    def _parse_call(self, reader: Reader) -> Parse[bool]:
        return _parse_json_call(reader, bool)


class Generic(Hermes):
    """For a template that knows no tools: they, their calls and their results are plain text."""

    def template_options(self) -> Json:
        return super().template_options() | {"tools": None}

    def messages(self) -> Sequence[Json]:
        messages: list[Json] = []
        follows_result = False
        for turn in self.chat.messages:
            if is_result := turn["role"] == "tool":
                earlier = messages.pop()["content"] + "\n" if follows_result else ""
                result = f"{earlier}<tool_response>\n{turn['content']}\n</tool_response>"
                turn = message("user", result)
            elif calls := turn.get("tool_calls"):
                texts = (f"{self.opener}\n{dumps(c['function'])}\n{self.closer}" for c in calls)
                turn = message("assistant", "\n".join([turn["content"], *texts]).lstrip())
            messages.append(turn)
            follows_result = is_result
        if self.chat.tools:
            tools = "\n".join(dumps(tool.for_template()["function"]) for tool in self.chat.tools)
            system = message("system", INSTRUCTIONS.format(tools=tools))
            messages.insert(len(system_texts(messages)), system)
        return messages


class Llama(Dialect):
    """Llama 3: the whole reply is {"name": ..., "parameters": {...}}, with or without a tag."""

    opener, closer = "<|python_tag|>", ""

    def messages(self) -> Sequence[Json]:
        """Its template takes one call per message."""
        return [
            turn | {"tool_calls": [call]} if call else turn
            for turn in self.chat.messages
            for call in turn.get("tool_calls", [None])
        ]

    def _tools_rule(self, rules: Rules, space: str) -> str:
        opener, call = rules.literal(self.opener), self._any_call_rule(rules)
        # Only the tag tells a call from an answer in JSON.
        call = f"{opener}{'?' if self.chat.schema is None else ''} {call}"
        answer = r"/[^{\s<](?s:.*)/" if self.chat.schema is None else self._answer_rule(rules)
        return f"{space} {call if self.chat.must_call else either([call, answer])}"

    def _call_rule(self, rules: Rules, tool: Tool) -> str:
        head = rules.literal(f'{{"name": "{tool.name}", "parameters": ')
        return f'{head} {rules.json(tool.parameters)} "}}"'

    def _parse_calls(self, reader: Reader) -> Parse[None]:
        if not (yield from reader.accept(self.opener)) and self.chat.schema is not None:
            return
        start = reader.at
        while (yield from reader.peek("{")) and (yield from self._parse_call(reader)):
            yield from reader.accept(";")
            yield from reader.skip_space()
            start = reader.at
        reader.at = start

    def _parse_call(self, reader: Reader) -> Parse[bool]:
        return _parse_json_call(reader, {tool.name for tool in self.chat.tools}.__contains__)


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def report_calls(reader: Reader, calls: Any, is_name: Callable[[str], bool] = bool) -> bool:
    """Report one parsed call or a list of them, if that is what `calls` is."""
    calls = calls if isinstance(calls, list) else [calls]
    names: list[Any] = [isinstance(call, dict) and call.get("name") for call in calls]
    if not all(isinstance(name, str) and is_name(name) for name in names):
        return False
    for name, call in zip(names, calls, strict=True):
        arguments = call.get("arguments", call.get("parameters")) or {}
        reader.start_call(name)
        reader.add_arguments(arguments if isinstance(arguments, str) else dumps(arguments))
        reader.in_call = False
    return bool(calls)


def _parse_json_call(reader: Reader, is_name: Callable[[str], bool]) -> Parse[bool]:
    """A call in the usual order is streamed. Any other is read whole."""
    start = reader.at
    if (name := (yield from _parse_head(reader))) and is_name(name):
        reader.start_call(name)
        reader.in_call = not (yield from reader.json_value(reader.add_arguments))
        yield from reader.accept("}")
        return True
    reader.at = start
    pieces: list[str] = []
    if (yield from reader.peek("{", "[")):
        yield from reader.json_value(pieces.append)
    try:
        return report_calls(reader, from_json("".join(pieces), allow_inf_nan=False), is_name)
    except ValueError:
        return False


def _parse_head(reader: Reader) -> Parse[str | None]:
    """The name, if the arguments' object comes right after it."""
    for mark in "{", '"name"', ":", '"':
        if not (yield from reader.accept(mark)):
            return None
    name = yield from reader.read_until('"', "\n")
    for marks in ['"'], [","], ['"arguments"', '"parameters"'], [":"]:
        if not (yield from reader.accept(*marks)):
            return None
    return name if (yield from reader.peek("{")) else None
