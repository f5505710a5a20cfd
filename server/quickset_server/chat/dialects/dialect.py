"""How a family of models writes thoughts and tool calls: to prompt for, to enforce and to read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from quickset_engine import Grammar, RequestError, Vocabulary

from ..conversation import Chat, Json, Tool
from .reader import Parse, Reader
from .rules import SPACE, TEXT, Rules, either


class Traits:
    """What a model's tokenizer and template tell about it."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self.template = str(tokenizer.chat_template or "")
        self.added: dict[str, int] = tokenizer.get_added_vocab()
        self.thinks = bool(tokenizer.has_thinking or "</think>" in self.template)
        self.think_start: str = tokenizer.think_start or "<think>"
        self.think_end: str = tokenizer.think_end or "</think>"


class Dialect(ABC):
    """Made for one chat. By default a reply is a thought, then text, then calls between tags."""

    opener, closer = "<tool_call>", "</tool_call>"
    other_tags: Sequence[str] = ()
    stops: Sequence[str] = ()

    def __init__(self, model: Traits, chat: Chat) -> None:
        self.model = model
        self.chat = chat
        tags = " ".join(
            [model.think_start, model.think_end, self.opener, self.closer, *self.other_tags]
        )
        self.markers = {text: i for text, i in model.added.items() if text in tags and text.strip()}
        self._callable = [_closed(tool) for tool in chat.callable_tools]
        self._in_thought = False  # when the reply begins
        self._may_think = model.thinks and chat.effort != "none"

    # The prompt

    def messages(self) -> Sequence[Json]:
        return self.chat.messages

    def template_options(self) -> Json:
        options: Json = {"tools": [tool.for_template() for tool in self.chat.tools] or None}
        return options | (self._effort_options(self.chat.effort) if self.chat.effort else {})

    def _effort_options(self, effort: str) -> Json:
        if effort == "none":
            return {"enable_thinking": False}
        if self.chat.effort_is_binding and not self.model.thinks:
            raise RequestError("reasoning_effort: this model does not think", "reasoning_effort")
        return {"enable_thinking": True, "reasoning_effort": effort}

    def finish_prompt(self, prompt: str) -> str:
        """Note whether the template has opened a thought, and close one that is not wanted."""
        if prompt.rstrip().endswith(self.model.think_end):
            self._may_think = False
        elif prompt.rstrip().endswith(self.model.think_start):
            if self.chat.effort == "none":
                return f"{prompt}\n{self.model.think_end}\n\n"
            self._in_thought = True
        return prompt

    # The grammar

    def grammar(self) -> Grammar | None:
        if not self.chat.is_enforced:
            return None
        if self.chat.schema is not None:  # alone, since a thought before it can hide a fault
            self._compile(self._answer_rule, "the schema", "response_format")
        with suppress(RequestError):
            return self._compile(self._reply_rule)
        # Only now is it worth compiling each tool, to find the one at fault.
        self._callable = [self._enforceable(tool) for tool in self._callable]
        return self._compile(self._reply_rule)

    def _reply_rule(self, rules: Rules) -> str:
        thought = rules.through(self.model.think_end)
        if not self._in_thought:
            opener = rules.literal(self.model.think_start)
            thought = f"({opener} {thought})?" if self._may_think else ""
        space = SPACE if thought else ""
        if not self.chat.tools:
            return f"{thought} {space} {self._answer_rule(rules)}"
        return f"{thought} {self._tools_rule(rules, space)}"

    def _answer_rule(self, rules: Rules) -> str:
        return TEXT if self.chat.schema is None else rules.json(self.chat.schema)

    def _tools_rule(self, rules: Rules, space: str) -> str:
        opener, calls = rules.literal(self.opener), self._any_call_rule(rules)
        if self.chat.parallel_calls:
            calls = rf'{calls} ("\n" {opener} {calls})*'
        if self.chat.must_call:
            return f"{space} {opener} {calls}"
        if self.chat.schema is None:
            return either([f"{rules.through(self.opener)} {calls}", TEXT])
        return f"{space} {either([f'{opener} {calls}', self._answer_rule(rules)])}"

    def _any_call_rule(self, rules: Rules) -> str:
        return rules.named(either(self._call_rule(rules, tool) for tool in self._callable))

    def _enforceable(self, tool: Tool) -> Tool:
        """Only a strict tool is refused for its schema. Another then takes any arguments."""
        try:
            self._compile(lambda rules: self._call_rule(rules, tool), f"the schema of {tool.name}")
        except RequestError:
            if tool.strict:
                raise
            return replace(tool, parameters={"type": "object"})
        return tool

    def _compile(
        self, rule: Callable[[Rules], str], what: str = "the tools", param: str = "tools"
    ) -> Grammar:
        rules = Rules(self.markers)
        try:
            return self.model.vocabulary.grammar(rules.grammar(rule(rules)))
        except RequestError as error:
            message = f"{what} cannot be enforced: {error}"
            raise RequestError(message, param, "invalid_schema") from error

    @abstractmethod
    def _call_rule(self, rules: Rules, tool: Tool) -> str:
        """All of a call that follows its opener."""

    # The reply

    def parse(self, reader: Reader) -> Parse[None]:
        reader.is_thinking = self._in_thought
        if (yield from reader.accept(self.model.think_start)) or self._in_thought:
            reader.is_thinking = True
            yield from reader.skip_space()
            yield from reader.until([self.model.think_end], reader.think, trim=True)
            yield from reader.accept(self.model.think_end)
            reader.is_thinking = False
            yield from reader.skip_space()
        if self.chat.tools:
            yield from self._parse_calls(reader)
        yield from reader.until([], reader.say)

    def _parse_calls(self, reader: Reader) -> Parse[None]:
        while True:
            if self.chat.schema is None:  # or a tag in one of the answer's strings is no tag
                yield from reader.until([self.opener], reader.say, trim=True)
            start = reader.at
            if not (yield from reader.accept(self.opener)):
                return
            inside = reader.at
            if (yield from self._parse_call(reader)):
                yield from reader.close(self.closer)
                yield from reader.skip_space()
            else:
                reader.say(reader.text[start:inside])
                reader.at = inside

    @abstractmethod
    def _parse_call(self, reader: Reader) -> Parse[bool]:
        """Read from the opener up to the closer. False if that is no call, and so is text."""


def _closed(tool: Tool) -> Tool:
    """Arguments are an object, and have only the listed properties unless the schema says more."""
    closed = {"additionalProperties": False} if "properties" in tool.parameters else {}
    return replace(tool, parameters=closed | tool.parameters | {"type": "object"})
