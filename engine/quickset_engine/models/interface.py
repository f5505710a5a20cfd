"""What the engine asks of a model, target and drafter alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import mlx.core as mx

from ..tree import Tree


class Resumable(Protocol):
    """What a model or drafter keeps for one sequence, and can pass on to another that begins alike.

    Keys and values can be cut back to any length. A recurrent state or a sliding window cannot, so
    it can only go back to where it was marked.
    """

    @property
    def nbytes(self) -> int: ...

    def mark(self) -> None:
        """Make the present length one that `fork` can return to."""

    def resumable(self, limit: int) -> int:
        """The greatest length up to `limit` that `fork` takes. 0 always is one."""

    def fork(self, length: int) -> Self:
        """The state after the first `length` tokens. Neither copy is affected by the other."""


class Cache(Resumable, Protocol):
    """A sequence's history, and after it the rows of a tree that await their verdict."""

    length: int  # tokens of history
    # Hidden states of the newest history, [tokens, width] each, until a drafter takes them.
    taps: list[mx.array]

    def commit(self, path: Sequence[int]) -> None:
        """Append these rows, a path from the root, to the history, and drop all others."""

    def flush(self) -> None:
        """Fold in what is pending, and evaluate whatever is still lazy."""


@dataclass(frozen=True)
class Segment:
    """One sequence's share of a pass. Its root sits at position `cache.length`.

    If the cache still holds uncommitted rows, the tree begins with those and the pass computes only
    the others. That is how a draft model grows a tree.
    """

    cache: Cache
    tree: Tree
    outputs: int  # how many of the last rows need logits
    is_prefill: bool = False  # a chain that is sure to be committed whole


class Model(Protocol):
    has_experts: bool
    rewinds: bool  # whether its caches can go back to any length without marks
    no_trees: str | None  # why it takes only chains that are committed whole, if so

    def new_cache(self) -> Cache: ...

    def forward(self, segments: Sequence[Segment]) -> list[mx.array]:
        """One pass. Returns each segment's lazy logits, [outputs, vocab]."""

    def footprint(self, tokens: int, rows: int) -> int:
        """The most bytes that a cache of so many tokens takes, during a pass of so many rows."""
