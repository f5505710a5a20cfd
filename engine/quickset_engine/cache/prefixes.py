"""Finished sequences, parked so that a request which begins like one need not be read again."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .interface import Cache, Resumable

MAX_PARKED = 32

Tokens = NDArray[np.int32]


def as_array(tokens: Sequence[int]) -> Tokens:
    return np.array(tokens, np.int32)


@dataclass(eq=False)
class Prefix:
    """Tokens, and all that the target and the drafters have made of them."""

    tokens: Tokens
    cache: Cache
    drafting: Mapping[str, Resumable]

    @property
    def nbytes(self) -> int:
        return sum(state.nbytes for state in (self.cache, *self.drafting.values()))

    def shared_with(self, tokens: Tokens) -> int:
        size = min(len(tokens), len(self.tokens))
        differs = tokens[:size] != self.tokens[:size]
        return int(differs.argmax()) if differs.any() else size

    def resumable(self, length: int) -> int:
        """The greatest length up to this one to which the target and every drafter can return."""
        states = self.cache, *self.drafting.values()
        while (agreed := min(state.resumable(length) for state in states)) < length:
            length = agreed
        return length


@dataclass(frozen=True)
class Hit:
    prefix: Prefix | None = None
    length: int = 0  # that can be resumed
    shared: int = 0  # with any prefix, resumable or not


class PrefixStore:
    def __init__(self) -> None:
        self._parked: dict[Prefix, int] = {}  # with their sizes, the least recently used first

    def __len__(self) -> int:
        return len(self._parked)

    @property
    def nbytes(self) -> int:
        return sum(self._parked.values())

    def park(self, prefix: Prefix) -> None:
        for other in list(self._parked):
            if self._covers(prefix, other):
                del self._parked[other]
        self._parked[prefix] = prefix.nbytes
        if len(self._parked) > MAX_PARKED:
            self.evict()

    def find(self, tokens: Tokens, running: Iterable[Prefix] = ()) -> Hit:
        """The best place to resume from. The last token is always read again, for its logits."""
        best, most_shared = Hit(), 0
        for prefix in (*self._parked, *running):
            shared = prefix.shared_with(tokens[:-1])
            most_shared = max(most_shared, shared)
            if shared > best.length and (length := prefix.resumable(shared)) > best.length:
                best = Hit(prefix, length)
        return Hit(best.prefix, best.length, most_shared)

    def used(self, prefix: Prefix, length: int) -> None:
        """A sequence that continues a prefix to its end takes it over, which saves a copy."""
        size = self._parked.pop(prefix, None)
        if size is not None and length < len(prefix.tokens):
            self._parked[prefix] = size

    def clear(self) -> None:
        self._parked.clear()

    def evict(self) -> None:
        del self._parked[next(iter(self._parked))]

    @staticmethod
    def _covers(new: Prefix, old: Prefix) -> bool:
        length = len(old.tokens)
        repeats = new.shared_with(old.tokens) == length
        return repeats and new.resumable(length) == length
