"""Plain decoding on mlx-lm's own caches, for families that cannot verify a tree."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any, cast

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import KVCache, make_prompt_cache

from ..cache.tree_cache import thin_out
from ..tree import Tree
from . import seam
from .interface import Segment

MAX_MARKS = 2  # each is a whole copy


class StockCache:
    def __init__(self, module: seam.Module) -> None:
        self._module = module
        self.layers: list[Any] = make_prompt_cache(module)
        self.rewinds = all(type(layer) is KVCache for layer in self.layers)
        self.length = 0
        self.taps: list[mx.array] = []
        self._marks: dict[int, list[Any]] = {}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in _arrays([self.layers, *self._marks.values()]))

    def commit(self, path: Sequence[int]) -> None:
        self.length += len(path)

    def flush(self) -> None:
        mx.eval(_arrays(self.layers))

    def mark(self) -> None:
        if not self.rewinds:
            self._marks = thin_out(
                self._marks | {self.length: copy.deepcopy(self.layers)}, MAX_MARKS
            )

    def resumable(self, limit: int) -> int:
        if self.rewinds or limit >= self.length:
            return min(limit, self.length)
        return max((mark for mark in self._marks if mark <= limit), default=0)

    def fork(self, length: int) -> "StockCache":
        twin = StockCache(self._module)
        if length:
            twin.length = length
            twin.layers = copy.deepcopy(self._marks.get(length, self.layers))
            twin._marks = {mark: saved for mark, saved in self._marks.items() if mark <= length}
            for layer in twin.layers if self.rewinds else ():
                layer.trim(self.length - length)
        return twin


def _arrays(tree: Any) -> list[mx.array]:
    """Every array in some caches, whatever their classes and however they nest."""
    found = []
    for _, leaf in cast(list[tuple[str, Any]], tree_flatten(tree)):
        if isinstance(leaf, mx.array):
            found.append(leaf)
        elif type(leaf).__module__.startswith("mlx_lm."):
            found += _arrays(vars(leaf))
    return found


class StockModel:
    def __init__(self, module: seam.Module, no_trees: str) -> None:
        self.no_trees: str | None = no_trees
        self.has_experts = seam.has_experts(module)
        self._module = module
        self.rewinds = self.new_cache().rewinds

    def new_cache(self) -> StockCache:
        return StockCache(self._module)

    def forward(self, segments: Sequence[Segment]) -> list[mx.array]:
        results = []
        for segment in segments:
            assert segment.tree.is_chain
            layers = cast(StockCache, segment.cache).layers
            logits = self._module(mx.array([segment.tree.tokens]), cache=layers)
            results.append(logits[0, len(segment.tree) - segment.outputs :])
        return results

    def footprint(self, tokens: int, rows: int) -> int:
        fixed, per_token = self._sizes
        return (fixed + per_token * (tokens + rows)) * (1 if self.rewinds else 1 + MAX_MARKS)

    @cached_property
    def _sizes(self) -> tuple[int, int]:
        """Read off the shapes after two passes that are never evaluated."""
        cache, sizes = self.new_cache(), []
        for _ in range(2):
            self.forward([Segment(cache, Tree.chain([0] * KVCache.step), outputs=0)])
            sizes.append(cache.nbytes)
        return sizes[0], (sizes[1] - sizes[0]) // KVCache.step
