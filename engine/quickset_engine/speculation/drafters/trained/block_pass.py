"""One pass of a block drafter, as its attention layers meet it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import cast

import mlx.core as mx

from ....backends import AttentionMetadata, Backend, Layout
from ....cache.kv import KeyValues
from ....cache.tree_cache import TreeCache
from ....models.seam import Positions
from ....tree import Tree


class BlockPass:
    """For each sequence, `counts` new rows of context and then a block of `size` rows.

    All of them give keys and values. Only the block's rows ask.
    """

    def __init__(
        self, caches: Sequence[TreeCache], counts: Sequence[int], size: int, backend: Backend
    ) -> None:
        self._caches, self._counts, self._size, self._backend = caches, counts, size, backend
        block = Tree.chain([0] * size)
        self._layout, self._whole = Layout(block), Layout(block, two_way=True)
        positions, self._starts = [], [0, *accumulate(count + size for count in counts)]
        for cache, count in zip(caches, counts, strict=True):
            cache.hold(count + size)
            positions.append(range(cache.length, cache.length + cache.rows))
        self.key_positions = Positions(mx.array([p for rows in positions for p in rows]))
        asking = [p for rows in positions for p in rows[len(rows) - size :]]
        self.query_positions = Positions(mx.array(asking, mx.int32))

    def interleave(self, contexts: Sequence[mx.array], blocks: mx.array) -> mx.array:
        """Each sequence's context and then its block, end to end."""
        return mx.concatenate(
            [rows for pair in zip(contexts, blocks, strict=True) for rows in pair]
        )

    def start(self, layer: int, x: mx.array) -> None:
        """Let the device work on the layers so far, if this is where it should."""
        if layer in self._backend.traits.eval_after:
            mx.async_eval(x)

    def store(self, layer: int, keys: mx.array, values: mx.array) -> list[KeyValues]:
        stores = [cast(KeyValues, cache.layers[layer]) for cache in self._caches]
        for store, start, end in zip(stores, self._starts, self._starts[1:], strict=False):
            store.write(0, keys[:, :, start:end], values[:, :, start:end])
        return stores

    def attend(
        self, queries: mx.array, stores: list[KeyValues], is_causal: bool, sinks: mx.array | None
    ) -> mx.array:
        """`queries` is [1, heads, sequences * size, dim]."""
        layout, outputs = self._layout if is_causal else self._whole, []
        blocks = mx.split(queries, len(stores), axis=2)
        for q, kv, count in zip(blocks, stores, self._counts, strict=True):
            meta = AttentionMetadata(layout, kv.past + count, q.shape[-1] ** -0.5, kv.window, sinks)
            outputs.append(self._backend.attention(q, kv.buffers[0], kv.buffers[1], meta))
        return mx.concatenate(outputs, axis=2)
