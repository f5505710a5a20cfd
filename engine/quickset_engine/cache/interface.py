"""What the engine asks of the state that a model or drafter keeps for one sequence."""

from collections.abc import Sequence
from typing import Protocol, Self, runtime_checkable

import mlx.core as mx


class Resumable(Protocol):
    """What a model or drafter keeps for one sequence, and can pass on to another that begins alike.

    Keys and values can be cut back to any length. A recurrent state or a sliding window cannot, so
    it can only go back to a snapshot.
    """

    @property
    def nbytes(self) -> int: ...

    def snapshot(self) -> None:
        """Make the present length one that `fork` can return to."""

    def resumable(self, limit: int) -> int:
        """The greatest length up to `limit` that `fork` takes. 0 always is one."""

    def fork(self, length: int) -> Self:
        """The state after the first `length` tokens. Neither copy is affected by the other."""


@runtime_checkable
class Subscriber(Protocol):
    """A reader of the target's hidden states. A pass collects only those that somebody reads.

    Tap i is the output of layer i, -1 is the first layer's input, and the number of layers is the
    head's input, after the final norm.
    """

    taps: Sequence[int]
    queued: list[mx.array]  # each commit adds [tokens, width], with the taps side by side


class Cache(Resumable, Protocol):
    """A sequence's history, and after it the rows of a tree that await their verdict."""

    length: int  # tokens of history
    subscribers: Sequence[Subscriber]  # a fork has none

    def commit(self, path: Sequence[int]) -> None:
        """Append these rows, a path from the root, to the history, and drop all others."""

    def flush(self) -> None:
        """Fold in what is pending, and evaluate whatever is still lazy."""
