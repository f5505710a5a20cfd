"""What the engine asks of a model, target and drafter alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import mlx.core as mx

from ..tree import Tree


class Cache(Protocol):
    """A sequence's history, and after it the rows of a tree that await their verdict."""

    length: int  # tokens of history

    def commit(self, path: Sequence[int]) -> None:
        """Append these rows, a path from the root, to the history, and drop all others."""

    def flush(self) -> None:
        """Evaluate whatever is still lazy."""


@dataclass(frozen=True)
class Segment:
    """One sequence's share of a pass. Its root sits at position `cache.length`.

    If the cache still holds uncommitted rows, the tree begins with those and the pass computes only
    the others. That is how a draft model grows a tree.
    """

    cache: Cache
    tree: Tree
    outputs: int  # how many of the last rows need logits


class Model(Protocol):
    def new_cache(self) -> Cache: ...

    def forward(self, segments: Sequence[Segment]) -> list[mx.array]:
        """One pass. Returns each segment's lazy logits, [outputs, vocab]."""
