"""Plain decoding on mlx-lm's own caches, for families that cannot verify a tree."""

from collections.abc import Sequence
from functools import cached_property
from typing import cast

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from ..cache.stock_cache import StockCache
from ..tree import Tree
from . import seam
from .interface import Segment


class StockModel:
    def __init__(self, module: seam.Module, no_trees: str) -> None:
        self.no_trees: str | None = no_trees
        self.module = module
        self.is_trimmable = self.new_cache().is_trimmable

    def new_cache(self) -> StockCache:
        return StockCache(self.module)

    def forward(self, segments: Sequence[Segment]) -> list[mx.array]:
        results = []
        for segment in segments:
            assert segment.tree.is_chain
            layers = cast(StockCache, segment.cache).layers
            logits = self.module(mx.array([segment.tree.tokens]), cache=layers)
            results.append(logits[0, len(segment.tree) - segment.outputs :])
        return results

    def footprint(self, tokens: int, rows: int) -> int:
        fixed, per_token = self._sizes
        return fixed + per_token * (tokens + rows)

    @cached_property
    def _sizes(self) -> tuple[int, int]:
        """Read off the shapes after two passes that are never evaluated."""
        cache, sizes = self.new_cache(), []
        for _ in range(2):
            self.forward([Segment(cache, Tree.chain([0] * KVCache.step), outputs=0)])
            sizes.append(cache.nbytes)
        return sizes[0], (sizes[1] - sizes[0]) // KVCache.step
