"""Reads a reply while it is being written.

A parser is a generator that yields whenever it needs more text. So it is written as if it had the
whole reply, and what it finds cannot depend on how the text was divided.
"""

import uuid
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import regex

from quickset_engine.api import partial_match

from ..events import Arguments, CallStart, Event, Reasoning, Text

T = TypeVar("T")
Parse = Generator[None, None, T]
Sink = Callable[[str], None]


class Reader:
    def __init__(self, parser: Callable[["Reader"], Parse[None]]) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self.is_thinking = False
        self.calls = 0
        self.in_call = False
        self._events: list[Event] = []
        self._parsing = parser(self)
        self.feed("")

    def feed(self, piece: str, is_last: bool = False) -> list[Event]:
        self.text += piece
        self.ended = is_last
        next(self._parsing, None)
        events, self._events = self._events, []
        return events

    @property
    def rest(self) -> str:
        return self.text[self.at :]

    def say(self, text: str) -> None:
        if text:
            self._events.append(Text(text))

    def think(self, text: str) -> None:
        if text:
            self._events.append(Reasoning(text))

    def start_call(self, name: str, own_id: str = "") -> None:
        """An id that the model wrote ends ours, so that the next prompt can show it again."""
        call_id = f"call_{uuid.uuid4().hex[:24]}" + (f"_{own_id}" if own_id else "")
        self._events.append(CallStart(self.calls, call_id, name))
        self.calls += 1
        self.in_call = True

    def add_arguments(self, text: str) -> None:
        if text:
            self._events.append(Arguments(self.calls - 1, text))

    def skip_space(self) -> Parse[None]:
        while True:
            self.at = len(self.text) - len(self.rest.lstrip())
            if self.rest or self.ended:
                return
            yield

    def peek(self, *markers: str) -> Parse[str | None]:
        """Which of the markers comes next, after any white space."""
        while True:
            rest = self.rest.lstrip()
            if found := next(filter(rest.startswith, markers), None):
                return found
            if self.ended or not any(marker.startswith(rest) for marker in markers):
                return None
            yield

    def accept(self, *markers: str) -> Parse[str | None]:
        """Like `peek`, and step over it."""
        if found := (yield from self.peek(*markers)):
            self.at = self.text.index(found, self.at) + len(found)
        return found

    def close(self, marker: str) -> Parse[None]:
        """Step over a closing marker, or as much of it as the reply got to."""
        if not (yield from self.accept(marker)) and marker.startswith(self.rest.lstrip()):
            self.at = len(self.text)

    def match(self, pattern: str) -> Parse[regex.Match[str] | None]:
        """Step over the pattern if it comes next. It must not look ahead."""
        while True:
            found = regex.match(pattern, self.text, pos=self.at, partial=not self.ended)
            if not found or self.ended or found.end() < len(self.text):
                self.at = found.end() if found else self.at
                return found
            yield

    def until(self, markers: Sequence[str], sink: Sink, trim: bool = False) -> Parse[bool]:
        """Pass on the text up to the first marker, or with `trim`, up to the space before it.

        False if the reply ends first.
        """
        while True:
            rest = self.rest
            found = [rest.index(marker) for marker in markers if marker in rest]
            if self.ended and not found:
                self._take(len(rest), sink)
                return False
            ends = found or [partial_match(rest, marker) for marker in markers]
            end = min(ends, default=len(rest))
            self._take(len(rest[:end].rstrip()) if trim else end, sink)
            if found:
                return True
            yield

    def read_until(self, *markers: str) -> Parse[str | None]:
        """The text up to the first marker, or None if the reply ends first."""
        pieces: list[str] = []
        return "".join(pieces) if (yield from self.until(markers, pieces.append)) else None

    def json_value(self, sink: Sink) -> Parse[bool]:
        """Pass on an object or array, valid or not. False if the reply ends first.

        If its brackets do not match, it ends at the next tag outside a string.
        """
        depth, in_string, escaped = 0, False, False
        yield from self.skip_space()
        while True:
            for count, char in enumerate(self.rest):
                if in_string:
                    in_string, escaped = escaped or char != '"', char == "\\" and not escaped
                    continue
                in_string = char == '"'
                depth += (char in "{[") - (char in "}]")
                if char == "<" or not depth:
                    self._take(count + (char != "<"), sink)
                    return True
            self._take(len(self.rest), sink)
            if self.ended:
                return False
            yield

    def _take(self, count: int, sink: Sink) -> None:
        sink(self.text[self.at : self.at + count])
        self.at += count
