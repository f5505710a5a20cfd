"""Limits on how long a thought and how short a reply may be, which go by each row's own path."""

import codecs
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from ..tree import Path
from .grammar import Mask, Vocabulary

LONGEST_CHARACTER = 4  # bytes


class Limit(Protocol):
    """It yields to a grammar: it never takes away the last token that one allows."""

    def advance(self, tokens: Sequence[int]) -> None: ...

    def binds(self, path: Path) -> bool:
        """Whether it has a say in the token that follows the path."""

    def narrow(self, path: Path, allowed: Mask) -> Mask:
        """For a path that it binds."""


class MinTokens:
    def __init__(self, count: int, ends: Collection[int]) -> None:
        self._missing = count
        self._ends = np.array(list(ends), int)

    def advance(self, tokens: Sequence[int]) -> None:
        self._missing -= len(tokens)

    def binds(self, path: Path) -> bool:
        return len(path) < self._missing

    def narrow(self, path: Path, allowed: Mask) -> Mask:
        narrowed = allowed.copy()
        narrowed[self._ends[self._ends < len(allowed)]] = False
        return narrowed if narrowed.any() else allowed


@dataclass(frozen=True, kw_only=True)
class ThoughtBudget:
    """A thought that opens the reply is closed for the model once it has `tokens` tokens."""

    tokens: int
    opener: str = "<think>"
    closer: str = "</think>"
    is_open: bool = False  # the prompt ends inside the thought
    other_ends: Sequence[str] = ()  # with which the model may leave it, such as a call's opener


class Place(NamedTuple):
    stage: Literal["before", "inside", "after"]
    tail: bytes = b""  # enough of the text to find a marker that is spelled in several tokens
    spent: int = 0
    closed: int = 0  # of the closing tokens


class ThoughtLimit:
    def __init__(self, budget: ThoughtBudget, tokenizer: Any, vocabulary: Vocabulary) -> None:
        vocabulary.load()
        self._budget = budget.tokens
        self._opener = budget.opener.strip().encode()
        self._ends = [end.strip().encode() for end in (budget.closer, *budget.other_ends)]
        self._kept = max(LONGEST_CHARACTER, *map(len, self._ends))
        self._closing = tokenizer.encode(f"\n{budget.closer.lstrip()}", add_special_tokens=False)
        self._bytes_of = vocabulary.bytes_of
        self._place = Place("inside" if budget.is_open else "before")

    def advance(self, tokens: Sequence[int]) -> None:
        self._place = self._after(tokens)

    def binds(self, path: Path) -> bool:
        return self._place.spent + len(path) >= self._budget and self._is_due(self._after(path))

    def narrow(self, path: Path, allowed: Mask) -> Mask:
        forced = allowed & (np.arange(len(allowed)) == self._closing[self._after(path).closed])
        return forced if forced.any() else allowed

    def _after(self, tokens: Sequence[int]) -> Place:
        return reduce(self._step, tokens, self._place)

    def _step(self, place: Place, token: int) -> Place:
        if place.stage == "after":
            return place
        text = place.tail + self._bytes_of(token)
        if place.stage == "before":
            if (text := text.lstrip()).startswith(self._opener):
                return Place("inside", text.removeprefix(self._opener))
            return Place("before", text) if self._opener.startswith(text) else Place("after")
        if self._is_due(place) and token == self._closing[place.closed]:
            is_last = place.closed + 1 == len(self._closing)
            return Place("after" if is_last else "inside", text, place.spent, place.closed + 1)
        if any(end in text for end in self._ends):
            return Place("after")
        return Place("inside", text[-self._kept :], place.spent + 1)

    def _is_due(self, place: Place) -> bool:
        """A character that is under way is finished first."""
        if place.stage != "inside" or (excess := place.spent - self._budget) < 0:
            return False
        _, whole = codecs.utf_8_decode(place.tail, "ignore", False)
        return whole == len(place.tail) or excess >= LONGEST_CHARACTER
