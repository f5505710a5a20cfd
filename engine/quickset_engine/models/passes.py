"""One pass, as the model's layers meet it.

The model sees one sequence: all segments' rows, end to end. So each matmul spans them all. Where it
turns to its cache, it finds a `LayerView`, which takes the segments apart again.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, cast

import mlx.core as mx

from ..backends import Backend, Layout
from ..cache.interface import Subscriber
from ..cache.kv import KeyValues
from ..cache.tree_cache import TreeCache
from .interface import Segment
from .seam import Positions

StatefulOp = Callable[..., mx.array]  # takes a `LayerView` and then arrays


class Pass:
    """The segments of one pass, and where each lies among its rows."""

    def __init__(self, segments: Sequence[Segment], backend: Backend) -> None:
        self.backend = backend
        self.segments = segments
        self.caches = [cast(TreeCache, segment.cache) for segment in segments]
        self.layouts = [Layout(s.tree, c.rows) for s, c in zip(segments, self.caches, strict=True)]
        tokens: list[int] = []
        positions: list[int] = []
        outputs: list[int] = []
        for segment, cache in zip(segments, self.caches, strict=True):
            root = cache.length + segment.shift
            tokens += segment.tree.tokens[cache.rows :]
            positions += [root + depth for depth in segment.tree.depths[cache.rows :]]
            outputs += range(len(tokens) - segment.outputs, len(tokens))
        anchors = [segment.anchor for segment in segments if segment.anchor is not None]
        self.tokens = mx.concatenate(anchors, axis=1) if anchors else mx.array([tokens])
        self.images = images = segments[-1].images  # a pass has at most one chunk, at its end
        self._chunk_start = start = len(tokens) - self.layouts[-1].rows
        self.positions = Positions(mx.array(positions))
        if images and images.sections:
            time, *others = (mx.array([*positions[:start], *axis]) for axis in images.axes)
            self.positions = Positions(time, list(zip(others, images.sections[1:], strict=True)))
        self.aux_layers = {
            layer for c in self.caches for reader in c.subscribers for layer in reader.aux_layers
        }
        self._hidden: dict[int, list[mx.array]] = {}  # for each of those, each segment's rows
        # For each array of keys in the pass, by its id: the layer that stored it.
        self.holders: dict[int, LayerView] = {}
        self.routes: list[mx.array] = []  # that lead each row to its LoRA adapters
        self.has_outputs = bool(outputs)
        self._outputs = None if len(outputs) == len(tokens) else mx.array(outputs, mx.int32)

    def views(self) -> list["LayerView"]:
        return [LayerView(self, index) for index in range(len(self.caches[0].layers))]

    def chunked_mask(self, size: int) -> "TreeMask":
        """Each row sees back to the last multiple of `size` positions."""
        return TreeMask(self, size, reaches=self.split(self.positions.array % size + 1))

    def with_images(self, hidden: mx.array, depth: int) -> mx.array:
        """The input of that layer, [1, rows, width], with the images' share in it."""
        for row, arrays in self.images.runs if self.images else ():
            start = self._chunk_start + row
            for own in arrays[depth : depth + 1]:
                before, run, after = mx.split(hidden, [start, start + len(own)], axis=1)
                own = own.astype(hidden.dtype)[None]
                hidden = mx.concatenate([before, run + own if depth else own, after], axis=1)
        return hidden

    def narrow(self, x: mx.array) -> mx.array:
        """Of [1, rows, width], the rows that need logits. Only the first call drops any."""
        outputs, self._outputs = self._outputs, None
        return x if outputs is None else mx.take(x, outputs, axis=1)

    def split(self, x: mx.array, axis: int = 0) -> list[mx.array]:
        return _split(x, [layout.rows for layout in self.layouts], axis)

    def record(self, layer: int, hidden: mx.array) -> None:
        """Keep hidden states [1, rows, width], if any subscriber reads them."""
        if layer in self.aux_layers:
            self._hidden[layer] = self.split(hidden.squeeze(0))

    def finish(self, logits: mx.array) -> list[mx.array]:
        """Note the new rows in the caches, and give each segment its logits."""
        self.holders.clear()  # a cycle would keep the rows alive until the next collection
        for index, (cache, layout) in enumerate(zip(self.caches, self.layouts, strict=True)):
            cache.hold(
                layout.nodes, [self._aux_states(index, reader) for reader in cache.subscribers]
            )
        return _split(self.narrow(logits).squeeze(0), [s.outputs for s in self.segments], 0)

    def _aux_states(self, index: int, reader: Subscriber) -> mx.array:
        hidden = mx.concatenate(
            [self._hidden[layer][index] for layer in reader.aux_layers], axis=-1
        )
        is_read = reader.reads_prompt or self.segments[index].outputs
        return hidden if is_read else mx.zeros_like(hidden)


def _split(x: mx.array, sizes: Sequence[int], axis: int) -> list[mx.array]:
    return list(mx.split(x, list(accumulate(sizes[:-1])), axis)) if sizes[1:] else [x]


@dataclass(frozen=True)
class TreeMask:
    """Travels through the model in the place of a mask. The real ones differ by segment."""

    current: Pass
    window: int | None
    softcap: float = 0.0
    reaches: Sequence[mx.array] = ()  # for each segment, a narrower window for each row


class LayerView:
    """What one layer of the model takes for its cache.

    Its offset and its mask are opaque. So a family that computes with either, and would get a tree
    wrong, raises an error at load instead.
    """

    def __init__(self, current: Pass, index: int, members: slice = slice(None)) -> None:
        self.current = current
        self._members = members
        self.offset = current.positions
        self.index = index
        self._stored: tuple[mx.array, mx.array] | None = None

    def of(self, members: slice) -> "LayerView":
        """The same layer, for only some of the segments."""
        return LayerView(self.current, self.index, members)

    def make_mask(
        self, _rows: int = 0, return_array: bool = False, window_size: int | None = None
    ) -> TreeMask:
        layer = self.current.caches[0].layers[self.index]
        own = layer.window if isinstance(layer, KeyValues) else None
        return TreeMask(self.current, window_size or own)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        return keys, values  # `attend` stores them

    def keys_and_values(self) -> tuple[mx.array, mx.array] | None:
        """For a later layer that has none of its own. `attend` knows them again."""
        return self._stored

    def store(self, keys: mx.array, values: mx.array) -> None:
        self._stored, self.current.holders[id(keys)] = (keys, values), self
        distinct = (keys,) if values is keys else (keys, values)
        for kv, layout, *rows in self.segments(*distinct, axis=2):
            kv.write(layout.start, *rows)

    def stateful(self, op: StatefulOp, like: mx.array, *arrays: mx.array) -> mx.array:
        """Run a step that reads the cache, and whose result has the shape and type of `like`.

        A recording keeps `op` and calls it in every pass, so it must refer to nothing of this one.
        """
        return op(self, *arrays)

    def recorded_attention(
        self, q: mx.array, k: mx.array, v: mx.array, scale: float, mask: TreeMask, sinks: Any
    ) -> mx.array | None:
        """Return the result of attention, if a recording can take that step itself."""
        return None

    def segments(self, *arrays: mx.array, axis: int = 0) -> Iterator[tuple[Any, ...]]:
        """For each segment: this layer's cache, the layout, and its rows of each array."""
        layers = [cache.layers[self.index] for cache in self.current.caches[self._members]]
        layouts = self.current.layouts[self._members]
        pieces = [_split(array, [layout.rows for layout in layouts], axis) for array in arrays]
        return zip(layers, layouts, *pieces, strict=True)
