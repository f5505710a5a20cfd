"""A pass over trees, through an mlx-lm model.

The model sees one sequence: all segments' rows, end to end. So each matmul spans them all. Where it
turns to its cache, it finds a `LayerView`, which takes the segments apart again.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, cast

import mlx.core as mx

from ..ops import Layout, Ops
from . import seam
from .interface import Segment
from .kv import KeyValues


class TreeCache:
    def __init__(self, layers: list[KeyValues]) -> None:
        self.layers = layers
        self.length = 0
        self.rows = 0  # computed, but not committed

    def commit(self, path: Sequence[int]) -> None:
        if not self.rows:
            return
        misplaced = [row for slot, row in enumerate(path) if row != slot]
        moved = mx.array(misplaced) if misplaced else None
        for layer in self.layers:
            layer.commit(path, moved)
        self.length += len(path)
        self.rows = 0

    def flush(self) -> None:
        mx.eval([layer.buffers for layer in self.layers])


class Part(NamedTuple):
    cache: TreeCache
    layout: Layout


class Pass:
    """The segments of one pass, and where each lies among its rows."""

    def __init__(self, segments: Sequence[Segment], ops: Ops) -> None:
        self.ops = ops
        self.parts: list[Part] = []
        tokens: list[int] = []
        positions: list[int] = []
        outputs: list[int] = []
        for segment in segments:
            cache, tree = cast(TreeCache, segment.cache), segment.tree
            self.parts.append(Part(cache, Layout(tree, cache.rows)))
            tokens += tree.tokens[cache.rows :]
            positions += [cache.length + depth for depth in tree.depths[cache.rows :]]
            outputs += range(len(tokens) - segment.outputs, len(tokens))
        self.tokens = mx.array([tokens])
        self.positions = mx.array(positions)
        self.outputs = None if len(outputs) == len(tokens) else mx.array(outputs, mx.int32)
        self._bounds = list(accumulate(part.layout.rows for part in self.parts[:-1]))

    def split(self, x: mx.array, axis: int) -> list[mx.array]:
        return list(mx.split(x, self._bounds, axis)) if self._bounds else [x]

    def wanted(self, x: mx.array) -> mx.array:
        """Of [1, rows, width], the rows that need logits."""
        return x if self.outputs is None else mx.take(x, self.outputs, axis=1)


class TreeMask(NamedTuple):
    """Travels through the model in the place of a mask. The real ones differ by segment."""

    window: int | None


class LayerView:
    """What one layer of the model takes for its cache."""

    def __init__(self, current: Pass, index: int) -> None:
        self.current = current
        self.index = index
        self.offset = current.positions

    def make_mask(
        self, _rows: int, return_array: bool = False, window_size: int | None = None
    ) -> TreeMask:
        return TreeMask(window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        return keys, values  # `attend` stores them


def attend(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    cache: LayerView,
    scale: float,
    mask: TreeMask,
    sinks: mx.array | None = None,
) -> mx.array:
    """Attention for a whole pass: each segment's rows against that segment's own cache."""
    current, outputs = cache.current, []
    pieces = (current.split(x, axis=2) for x in (queries, keys, values))
    for (owner, layout), q, k, v in zip(current.parts, *pieces, strict=True):
        kv = owner.layers[cache.index]
        kv.write(layout.start, k, v)
        outputs.append(
            current.ops.attention(q, *kv.buffers, layout, kv.past, scale, mask.window, sinks)
        )
    return mx.concatenate(outputs, axis=2)


class TreeModel:
    def __init__(self, model: seam.Module, ops: Ops) -> None:
        self._model = model
        self._ops = ops
        self._current: Pass
        seam.install_ops(model, ops, attend)
        if "lm_head" in model:
            seam.wrap(model.lm_head, "__call__", self._project)
        else:
            seam.wrap(model.model.embed_tokens, "as_linear", self._project)

    def new_cache(self) -> TreeCache:
        return TreeCache([KeyValues() for _ in self._model.layers])

    def forward(self, segments: Sequence[Segment]) -> list[mx.array]:
        self._current = current = Pass(segments, self._ops)
        views = [LayerView(current, index) for index in range(len(self._model.layers))]
        try:
            logits = self._model(current.tokens, cache=views)[0]
        finally:
            del self._current
        for cache, layout in current.parts:
            cache.rows = layout.nodes
        bounds = list(accumulate(segment.outputs for segment in segments[:-1]))
        return list(mx.split(logits, bounds)) if bounds else [logits]

    def _project(self, head: Callable[..., Any], hidden: mx.array) -> Any:
        return head(self._current.wanted(hidden))
