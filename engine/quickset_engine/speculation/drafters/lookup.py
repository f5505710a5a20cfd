"""Guesses that the text goes on as it did the last time it ended like this, or as predicted."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from ...cache.interface import Rebuilt
from ...seq import Seq
from ..builder import Guess
from .interface import Ask

ORDERS = (4, 2, 1)  # lengths of the n-grams that are looked for
MAX_MATCHES = 8
MAX_LENGTH = 32  # a longer match says no more
PREDICTED = 4  # how much louder a match in the request's prediction votes
BYTES_PER_TOKEN = 8

Match = tuple[int, int]  # where its continuation starts, and its length


class Index(Rebuilt):
    """A growing text as an array. Scanning that is quicker than keeping a table of its n-grams."""

    def __init__(self) -> None:
        self._text = np.empty(0, np.int32)
        self._size = 0

    def extend(self, text: Sequence[int]) -> None:
        if len(text) > len(self._text):
            self._text = np.resize(self._text, 2 * len(text))
        self._text[self._size : len(text)] = text[self._size :]
        self._size = len(text)

    def matches(self, text: Sequence[int]) -> list[Match]:
        """The latest places that end like the text, those that share the longest n-gram first."""
        ends = np.flatnonzero(self._text[: self._size - 1] == text[-1]) + 1
        candidates = [ends]
        for back in range(2, min(ORDERS[0], len(text)) + 1):
            ends = ends[ends >= back]
            ends = ends[self._text[ends - back] == text[-back]]
            candidates += [ends] if back in ORDERS else []
        found: dict[int, int] = {}
        for ends in reversed(candidates):
            for end in reversed(ends[-MAX_MATCHES:].tolist()):
                if end not in found and len(found) < MAX_MATCHES:
                    length, limit = 1, min(end, MAX_LENGTH)
                    while length < limit and text[end - 1 - length] == text[-1 - length]:
                        length += 1
                    found[end] = length
        return list(found.items())


class LookupDrafter:
    name = "lookup"
    breadth = 0
    is_free = True
    is_trimmable = True

    def new_state(self) -> Index:
        return Index()

    def footprint(self, tokens: int, rows: int) -> int:
        return tokens * BYTES_PER_TOKEN

    def catch_up(self, seq: Seq) -> None:
        seq.drafting[self.name].extend(seq.tokens)

    def step(self, asks: Sequence[Ask]) -> None:
        for seq, (root,) in asks:
            if matches := seq.drafting[self.name].matches(seq.tokens):
                root.offer(self.name, partial(_continuations, seq.tokens, len(seq.tokens), matches))
            if (ahead := seq.prediction) and ahead.run:
                root.offer("prediction", partial(_predicted, ahead.tokens, ahead.place, ahead.run))


def _vote(length: int) -> float:
    return 0.15 * math.pow(min(length, MAX_LENGTH), 1.6)


def _predicted(tokens: Sequence[int], place: int, run: int) -> Iterator[Guess]:
    if place < len(tokens):
        vote = PREDICTED * _vote(run)
        yield Guess(
            tokens[place], vote / (1 + vote), partial(_predicted, tokens, place + 1, run + 1)
        )


def _continuations(
    text: Sequence[int], size: int, matches: list[Match], depth: int = 0
) -> Iterator[Guess]:
    """The matches vote for their next token, longer ones more loudly. One vote says "none"."""
    voters: defaultdict[int, list[Match]] = defaultdict(list)
    votes: defaultdict[int, float] = defaultdict(float)
    for start, length in matches:
        # A continuation that reaches the end of the text is a loop, and goes round again.
        token = text[start + depth % (size - start)]
        votes[token] += _vote(length + depth)
        voters[token].append((start, length))
    total = 1 + sum(votes.values())
    for token, group in voters.items():
        more = partial(_continuations, text, size, group, depth + 1)
        yield Guess(token, votes[token] / total, more)
