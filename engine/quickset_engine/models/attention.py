"""Stands in for mlx-lm's attention call, and gives each segment of a pass its own cache."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.models import base

from ..backends import AttentionMetadata, Layout
from .passes import LayerView, TreeMask


def attend(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    cache: Any,
    scale: float,
    mask: Any,
    sinks: mx.array | None = None,
) -> Any:
    """Store the keys and values, and attend. An earlier layer's keys are read from its cache."""
    if not isinstance(mask, TreeMask):
        if isinstance(cache, LayerView):
            raise TypeError("its attention takes a mask of its own making")
        return base.scaled_dot_product_attention(queries, keys, values, cache, scale, mask, sinks)
    op = partial(_attend, scale, mask.window, sinks, mask.softcap, mask.reaches)
    if holder := mask.current.holders.get(id(keys)):
        return op(holder, queries)
    if (out := cache.recorded_attention(queries, keys, values, scale, mask, sinks)) is not None:
        return out
    like = mx.zeros((*queries.shape[:-1], values.shape[-1]), mx.result_type(queries, keys, values))
    return cache.stateful(op, like, queries, keys, *(() if values is keys else (values,)))


def _attend(
    scale: float,
    window: int | None,
    sinks: mx.array | None,
    softcap: float,
    reaches: Sequence[mx.array],
    view: LayerView,
    queries: mx.array,
    *new: mx.array,
) -> mx.array:
    current, outputs = view.current, []
    if new:
        view.store(new[0], new[-1])
    for index, (kv, layout, q) in enumerate(view.segments(queries, axis=2)):
        if kv.window and kv.window < (window or math.inf):
            raise NotImplementedError("mlx-lm gives it a wider window in prefill than in decoding")
        images = current.segments[index].images
        if images and (images.two_way == "all" or (images.two_way and window)):
            layout = Layout(layout.tree, two_way=True)
        reach = reaches[index] if reaches else None
        dropped = current.caches[index].length - kv.past
        meta = AttentionMetadata(layout, kv.past, scale, window, sinks, softcap, reach, dropped)
        outputs.append(current.backend.attention(q, kv.buffers[0], kv.buffers[-1], meta))
    return mx.concatenate(outputs, axis=2)
