"""mlx-lm's own caches for one sequence, for families that cannot verify a tree."""

import copy
from collections.abc import Sequence
from typing import Any, cast

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import KVCache, make_prompt_cache

from .interface import Subscriber
from .tree_cache import thin_out

MAX_SNAPSHOTS = 2  # each is a whole copy


class StockCache:
    def __init__(self, module: Any) -> None:
        self._module = module
        self.layers: list[Any] = make_prompt_cache(module)
        self.rewinds = all(type(layer) is KVCache for layer in self.layers)
        self.length = 0
        self.subscribers: Sequence[Subscriber] = ()
        self._snapshots: dict[int, list[Any]] = {}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in _arrays([self.layers, *self._snapshots.values()]))

    def commit(self, path: Sequence[int]) -> None:
        self.length += len(path)

    def flush(self) -> None:
        mx.eval(_arrays(self.layers))

    def snapshot(self) -> None:
        if not self.rewinds:
            self._snapshots = thin_out(
                self._snapshots | {self.length: copy.deepcopy(self.layers)}, MAX_SNAPSHOTS
            )

    def resumable(self, limit: int) -> int:
        if self.rewinds or limit >= self.length:
            return min(limit, self.length)
        return max((snapshot for snapshot in self._snapshots if snapshot <= limit), default=0)

    def fork(self, length: int) -> "StockCache":
        twin = StockCache(self._module)
        if length:
            twin.length = length
            twin.layers = copy.deepcopy(self._snapshots.get(length, self.layers))
            twin._snapshots = {
                snapshot: saved for snapshot, saved in self._snapshots.items() if snapshot <= length
            }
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
