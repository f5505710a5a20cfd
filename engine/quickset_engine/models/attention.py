"""Stands in for mlx-lm's attention call, and gives each segment of a pass its own cache."""

import math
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
    current, outputs = mask.current, []
    if id(keys) not in current.holders:
        cache.store(keys, values)
    for index, (kv, layout, q) in enumerate(current.holders[id(keys)].segments(queries, axis=2)):
        if kv.window and kv.window < (mask.window or math.inf):
            raise NotImplementedError("mlx-lm gives it a wider window in prefill than in decoding")
        images = current.segments[index].images
        if images and (images.two_way == "all" or (images.two_way and mask.window)):
            layout = Layout(layout.tree, two_way=True)
        reach = mask.reaches[index] if mask.reaches else None
        meta = AttentionMetadata(layout, kv.past, scale, mask.window, sinks, mask.softcap, reach)
        outputs.append(current.backend.attention(q, kv.buffers[0], kv.buffers[-1], meta))
    return mx.concatenate(outputs, axis=2)
