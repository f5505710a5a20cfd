"""Finds out whether a model's layers can be parted, and what each one weighs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from ..cache.tree_cache import Layer
from ..errors import LoadError
from ..models import Model, Segment, seam
from ..models.passes import LayerView
from ..models.tree_model import TreeModel
from ..tree import Tree

ROWS = 3


def unsplittable(name: str, cause: str) -> LoadError:
    return LoadError(f"{name} cannot be split between ranks, because {cause}")


@dataclass(frozen=True)
class Run:
    """Some consecutive layers, by their weights and specimens of their caches."""

    weights: int
    caches: Sequence[Layer]

    @classmethod
    def of(cls, runs: Sequence["Run"]) -> "Run":
        return cls(sum(run.weights for run in runs), [c for run in runs for c in run.caches])

    def footprint(self, tokens: int, rows: int) -> int:
        return sum(cache.footprint(tokens, rows) for cache in self.caches)

    def slot_bytes(self) -> int:
        return sum(array.nbytes for cache in self.caches for array in cache.slots(0, 1).values())

    def snapshot_bytes(self, tokens: int) -> int:
        """Return the most that a snapshot after so many tokens takes."""
        return sum(cache.footprint(tokens, 0) for cache in self.caches if cache.needs_snapshots)


class Layers:
    """Layers can be parted if each runs once, in order, and passes on only its hidden state.

    `lazy` is a model that is never evaluated.
    """

    def __init__(self, name: str, lazy: Model) -> None:
        self._name = name
        if not isinstance(lazy, TreeModel):
            raise unsplittable(name, "it takes no trees, and only mlx-lm knows its caches")
        self.runs: list[Run] = []  # of one layer each
        self.extra_outputs: list[int | None] = []  # after the hidden state, if it returns a tuple
        self._previous: mx.array | None = None
        self._views: list[LayerView] = []
        self._cache = lazy.new_cache()
        layers = lazy.module.layers
        kinds = [type(layer) for layer in layers]
        for index, layer in enumerate(layers):
            seam.wrap(layer, "__call__", partial(self._observe, index, seam.weight_bytes(layer)))
        try:
            lazy.forward([Segment(self._cache, Tree.chain([0] * ROWS), ROWS)])
        finally:
            for layer, kind in zip(layers, kinds, strict=True):
                layer.__class__ = kind
        self._require(len(self.runs) == len(layers), "its layers do not run once each, in order")

    def __len__(self) -> int:
        return len(self.runs)

    def _observe(
        self, index: int, weights: int, layer: Callable[..., Any], *args: Any, **kw: Any
    ) -> Any:
        self._require(index == len(self.runs), "its layers do not run once each, in order")
        x, *others = dict(tree_flatten([args, kw])).values()
        self._require(not index or x is self._previous, "it computes between its layers")
        # A number for each row comes from its position or its token, which every rank knows.
        is_wide = any(isinstance(a, mx.array) and a.size > ROWS for a in others)
        views = [view for view in others if isinstance(view, LayerView)]
        self._require(
            not is_wide and not any(view in self._views for view in views),
            f"layer {index} reads embeddings, or keys and values, from outside itself",
        )
        blank = [cache for cache in self._cache.layers if not cache.arrays]
        out = layer(*args, **kw)
        self._views += views
        self.runs.append(Run(weights, [cache for cache in blank if cache.arrays]))
        self.extra_outputs.append(len(out) - 1 if isinstance(out, tuple) else None)
        self._previous = out[0] if isinstance(out, tuple) else out
        return out

    def _require(self, holds: bool, otherwise: str) -> None:
        if not holds:
            raise unsplittable(self._name, otherwise)
