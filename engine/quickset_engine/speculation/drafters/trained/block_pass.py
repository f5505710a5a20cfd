"""One pass of a block drafter, as its attention layers meet it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import cast

import mlx.core as mx

from ....backends import Backend, Layout, reference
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
        attention = self._causal if is_causal else self._two_way
        blocks = mx.split(queries, len(stores), axis=2)
        outputs = [
            attention(block, store, store.past + count, sinks)
            for block, store, count in zip(blocks, stores, self._counts, strict=True)
        ]
        return mx.concatenate(outputs, axis=2)

    def _causal(self, q: mx.array, store: KeyValues, past: int, sinks: mx.array | None) -> mx.array:
        scale = q.shape[-1] ** -0.5
        return self._backend.attention(
            q, *store.buffers, self._layout, past, scale, store.window, sinks
        )

    def _two_way(
        self, q: mx.array, store: KeyValues, past: int, sinks: mx.array | None
    ) -> mx.array:
        """Each row sees the whole block, and the context that lies within its own window."""
        scale, end = q.shape[-1] ** -0.5, past + self._size
        rows_as_heads = self._backend.traits.rows_as_heads
        if rows_as_heads and end <= (store.window or end):
            # All rows see what the last one sees, so they can pose as more heads of that row.
            sinks = None if sinks is None else mx.repeat(sinks, self._size)
            heads, last = q.reshape(1, -1, 1, q.shape[-1]), Layout(Tree.chain([0]))
            out = self._backend.attention(heads, *store.buffers, last, end - 1, scale, None, sinks)
            return out.reshape(q.shape)
        attention = reference.attention if rows_as_heads else self._backend.attention
        keys, values = store.buffers
        return attention(q, keys, values, self._whole, past, scale, store.window, sinks)
