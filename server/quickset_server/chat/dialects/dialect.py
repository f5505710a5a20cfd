"""What all dialects have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from quickset_engine.api import Grammar, RequestError

from ..conversation import Chat, Json, Settings, Tool
from ..formats.enforcement import Enforcer
from ..formats.format import TAG
from ..formats.reader import Parse, Reader
from ..formats.rules import TEXT, Rules
from ..formats.values import json_rule
from ..probes import ChatProfile
from ..stops import StoppingReader
from .prompt import Prompt, Style, write_prompt
from .trigger import Watch


class Thought(NamedTuple):
    opener: str
    closer: str
    is_open: bool  # the prompt ends inside it
    other_ends: Sequence[str] = ()


class Dialect(ABC):
    """Made for one chat. `tags` is text with all the tokens that its replies are read by."""

    stops: Sequence[str] = ()

    def __init__(self, model: ChatProfile, chat: Chat, style: Style, tags: str) -> None:
        self.model = model
        self.chat = chat
        self.markers = {text: i for text, i in model.tags.items() if text in tags}
        self._tags = {*re.findall(TAG, tags), *self.markers, *model.special}
        self._style = style
        self._prompt = Prompt("")
        self._enforcer = Enforcer(model.vocabulary, self.markers)

    def prompt(self) -> str:
        """With marks in what the client sent. The rest of a dialect depends on how it ends."""
        self._prompt = write_prompt(self.model, self.chat, self._style)
        return self._prompt.text

    @property
    @abstractmethod
    def thought(self) -> Thought | None:
        """None if the reply has no room for one."""

    @abstractmethod
    def parse(self, reader: Reader) -> Parse[None]: ...

    def new_reader(self, settings: Settings) -> StoppingReader:
        return StoppingReader(self.parse, settings.stop, settings.min_tokens)

    def spells_tag(self, stop: str) -> bool:
        """A stop string with a control token or a tag in it is meant for more than the answer."""
        return any(tag in stop for tag in self._tags)

    def missing_opener(self, reply: str) -> str:
        """Return the opener of a thought that this whole reply closes without having opened it."""
        return ""

    def grammar(self) -> Grammar | None:
        chat = self.chat
        if not (chat.tools or chat.limits_answer):
            return None
        try:
            self.model.vocabulary.load()
        except RequestError:
            if chat.is_enforced:
                raise
            return None
        schema = self._enforcer.answer(chat)

        def answer(rules: Rules) -> str:
            if chat.grammar:
                return rules.lark(chat.grammar)
            return TEXT if schema is None else json_rule(rules, schema)

        is_free = not (chat.must_call or chat.limits_answer)
        if chat.must_call and self._prompt.begun:
            raise RequestError("a message that is continued cannot be made a call", "tool_choice")

        def reply(rules: Rules, tools: Sequence[Tool]) -> str:
            if is_free:
                return self._triggered_rule(rules, tools)
            if self._prompt.begun:
                return answer(rules)
            return self._reply_rule(rules, tools, "" if chat.must_call else answer(rules))

        grammar = self._enforcer.reply(reply, chat.callable_tools, self._arguments_rule)
        if is_free:
            return grammar.triggered_by(self._watch())
        with suppress(RequestError):
            return grammar.after(self._prompt.begun.lstrip().encode())
        raise RequestError("the last message cannot be continued to match the format", "messages")

    @abstractmethod
    def _reply_rule(self, rules: Rules, tools: Sequence[Tool], answer: str) -> str:
        """A whole reply, which has calls or else matches `answer`, if there is one."""

    @abstractmethod
    def _triggered_rule(self, rules: Rules, tools: Sequence[Tool]) -> str:
        """The rest of a reply, beginning with a lead from `_watch`."""

    @abstractmethod
    def _watch(self) -> Watch: ...

    @abstractmethod
    def _arguments_rule(self, rules: Rules, schema: Json) -> str:
        """Arguments in every notation that the other rules use."""
