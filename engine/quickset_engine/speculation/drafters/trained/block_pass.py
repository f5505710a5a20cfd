"""One pass of a block drafter, as its attention layers meet it."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, zip_longest
from typing import cast

import mlx.core as mx

from ....backends import AttentionMetadata, Backend, Layout
from ....backends.ops.layout import Graft
from ....cache.kv import KeyValues
from ....cache.tree_cache import TreeCache
from ....models.seam import Positions
from ....tree import Tree
from ...verdict import Verdict


class BlockPass:
    """For each sequence, `counts` new rows of context and then a block of `size` rows.

    All of them give keys and values. Only the block's rows ask. With a verdict, the context ends
    with the rows of its tree, and the block goes on from the path that the device has accepted.
    """

    def __init__(
        self,
        caches: Sequence[TreeCache],
        counts: Sequence[int],
        size: int,
        backend: Backend,
        verdicts: Sequence[Verdict] = (),
    ) -> None:
        self._caches, self._backend = caches, backend
        self._starts = [0, *accumulate(count + size for count in counts)]
        self._layouts: list[tuple[Layout, Layout]] = []  # each sequence's: causal, and two-way
        keys, queries, block = [], [], Tree.chain([0] * size)
        for cache, count, verdict in zip_longest(caches, counts, verdicts):
            cache.hold(count + size)
            if verdict:
                trunk = count - len(verdict.tree)
                parents = *range(-1, trunk - 1), *(trunk + row for row in verdict.tree.parents)
                graft = partial(Graft, Tree((0,) * count, parents), trunk, verdict.leaf, size)
                causal, two_way = graft(two_way=False), graft(two_way=True)
                positions = mx.array(cache.length + causal.depths)[verdict.leaf]
                self._layouts.append((causal, two_way))
            else:
                positions = mx.array([*range(cache.length, cache.length + cache.rows)])
                self._layouts.append((Layout(block), Layout(block, two_way=True)))
            keys.append(positions)
            queries.append(positions[count:])
        self.key_positions = Positions(mx.concatenate(keys))
        self.query_positions = Positions(mx.concatenate(queries))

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
        blocks, outputs = mx.split(queries, len(stores), axis=2), []
        for q, kv, cache, layouts in zip(blocks, stores, self._caches, self._layouts, strict=True):
            layout = layouts[not is_causal]
            past = kv.past + cache.rows - layout.nodes
            meta = AttentionMetadata(layout, past, q.shape[-1] ** -0.5, kv.window, sinks)
            outputs.append(self._backend.attention(q, kv.buffers[0], kv.buffers[1], meta))
        return mx.concatenate(outputs, axis=2)
