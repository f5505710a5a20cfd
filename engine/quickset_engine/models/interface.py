"""What the engine asks of a model, target and drafter alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import mlx.core as mx

from ..cache import Cache
from ..tree import Tree

TwoWay = Literal["all", "sliding"]  # kinds of attention layer


@dataclass(frozen=True)
class ImageRows:
    """The rows of a chunk that come from a vision tower."""

    # Each run's first row, and [rows, width] in the place of its tokens' embeddings. Any further
    # arrays are added to the outputs of the first layers.
    runs: Sequence[tuple[int, Sequence[mx.array]]]
    two_way: TwoWay | None  # the layers in which all rows of the chunk see each other
    axes: Sequence[Sequence[int]]  # the time, row and column of each of the chunk's rows
    sections: Sequence[int]  # how many of RoPE's frequencies go by each; none if it has one axis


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
    # The token of a lone root [1, 1], while the device is still choosing it. All segments of a pass
    # have one, or none has.
    anchor: mx.array | None = None
    shift: int = 0  # of its positions in RoPE, since an image may take up fewer than it has rows
    images: ImageRows | None = None
    prefill_end: int = 0  # the length that the prefill will reach, if this is one of its chunks


class Model(Protocol):
    module: Any  # mlx-lm's, with Quickset's ops in it
    is_trimmable: bool  # whether its caches can go back to any length without snapshots
    no_trees: str | None  # why it takes only chains that are committed whole, if so

    def new_cache(self) -> Cache: ...

    def forward(self, segments: Sequence[Segment]) -> list[mx.array]:
        """One pass. Returns each segment's lazy logits, [outputs, vocab]."""

    def footprint(self, tokens: int, rows: int) -> int:
        """The most bytes that a cache of so many tokens takes, during a pass of so many rows."""
