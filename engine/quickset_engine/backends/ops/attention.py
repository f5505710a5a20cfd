"""Tree attention: the description of a pass that every implementation takes, and the reference."""

import math
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from ...tree import Tree
from . import packed
from .layout import Layout


class AttentionMetadata(NamedTuple):
    """What one sequence's rows attend to in one layer.

    Keys and values are whole buffers [1, kv_heads, capacity, dim], whose slots may be `packed`.
    They hold `past` slots of history, and then one slot for each node of the layout's tree.
    """

    layout: Layout
    past: int
    scale: float
    window: int | None = None  # the most positions that a row sees, its own included
    sinks: mx.array | None = None  # [heads], a score that takes weight and adds no value
    softcap: float = 0.0  # bounds the scores, by a tanh
    reach: mx.array | None = None  # [rows], a narrower window for each row
    dropped: int = 0  # positions before the first slot, which a window has left behind

    @property
    def slots(self) -> slice:
        """The slots that any row sees."""
        first = max(0, self.past + 1 - self.window) if self.window else 0
        return slice(first, self.past + self.layout.nodes)


AttentionOp = Callable[[mx.array, mx.array, mx.array, AttentionMetadata], mx.array]


def attention(q: mx.array, keys: mx.array, values: mx.array, meta: AttentionMetadata) -> mx.array:
    """Attend with queries [1, heads, rows, dim], each row to the history and its own path."""
    if packed.is_packed(keys):
        return unpacking(attention, q, keys, values, meta)
    layout, past = meta.layout, meta.past - meta.slots.start
    keys, values = keys[:, :, meta.slots], values[:, :, meta.slots]
    window = meta.window if meta.reach is None else meta.reach[:, None]
    if not meta.softcap:
        is_by_row = isinstance(window, mx.array)
        mask = layout.within(past, window) if is_by_row else layout.mask(past, meta.window)
        return mx.fast.scaled_dot_product_attention(
            q, keys, values, scale=meta.scale, mask=mask, sinks=meta.sinks
        )
    assert meta.sinks is None
    grouped = mx.unflatten(q * meta.scale, 1, (keys.shape[1], -1))
    scores = meta.softcap * mx.tanh(grouped @ keys[:, :, None].swapaxes(-1, -2) / meta.softcap)
    weights = mx.softmax(mx.where(layout.within(past, window), scores, -math.inf), -1, precise=True)
    return (weights @ values[:, :, None]).flatten(1, 2)


def unpacking(
    op: AttentionOp, q: mx.array, keys: mx.array, values: mx.array, meta: AttentionMetadata
) -> mx.array:
    """Run an op that takes no packed slots, a key head at a time, so that little is unpacked."""
    group, outputs = q.shape[1] // keys.shape[1], list[mx.array]()
    for head in range(keys.shape[1]):
        own = slice(head * group, (head + 1) * group)
        stored = [buffer[:, head : head + 1, meta.slots] for buffer in (keys, values)]
        stored = mx.depends(stored, outputs[-1:] or [q])  # or all are unpacked at the start
        k, v = (packed.unpack_slots(slots, q.dtype) for slots in stored)
        sinks = None if meta.sinks is None else meta.sinks[own]
        outputs.append(
            op(q[:, own], k, v, meta._replace(past=meta.past - meta.slots.start, sinks=sinks))
        )
    return mx.concatenate(outputs, axis=1)


def as_last_row(
    op: AttentionOp, q: mx.array, keys: mx.array, values: mx.array, meta: AttentionMetadata
) -> mx.array:
    """Have all queries see what the tree's last row sees, by posing as more heads of that row."""
    sinks = None if meta.sinks is None else mx.repeat(meta.sinks, q.shape[2])
    last = meta._replace(layout=Layout(Tree.chain([0])), past=meta.slots.stop - 1, sinks=sinks)
    return op(q.reshape(1, -1, 1, q.shape[-1]), keys, values, last).reshape(*q.shape[:-1], -1)


def two_way_by_causal(
    op: AttentionOp, q: mx.array, keys: mx.array, values: mx.array, meta: AttentionMetadata
) -> mx.array:
    """Let an op that only looks back take a two-way layout too. Others pass through."""
    if not meta.layout.two_way:
        return op(q, keys, values, meta)
    if not meta.window or meta.slots.stop <= meta.window:
        return as_last_row(op, q, keys, values, meta)
    # Each row looks back from the last slot, as far as its own window reaches.
    windows = reversed(range(meta.window, meta.window + q.shape[2]))
    rows = [
        as_last_row(op, q[:, :, row : row + 1], keys, values, meta._replace(window=window))
        for row, window in enumerate(windows)
    ]
    return mx.concatenate(rows, axis=2)
