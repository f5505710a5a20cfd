"""Keys and values in 8 bits, in plain MLX.

A slot is `dim` signed bytes, and then a float32 scale for each 64 of them. That makes it one row of
one array, so caches, blocks and files take it as they take any other.
"""

from collections.abc import Callable

import mlx.core as mx

from .layout import Layout

GROUP = 64


def is_packed(slots: mx.array) -> bool:
    return slots.dtype == mx.int8


def dim_of(slots: mx.array) -> int:
    width = slots.shape[-1]
    return width + 4 * (-width // (GROUP + 4)) if is_packed(slots) else width


def pack_slots(x: mx.array) -> mx.array:
    """[..., dim] to int8 [..., dim + 4 * groups]."""
    groups = _grouped(x.astype(mx.float32))
    scales = mx.maximum(mx.abs(groups).max(axis=-1, keepdims=True), 1e-30) / 127
    whole = mx.round(groups / scales).astype(mx.int8).flatten(-2)[..., : x.shape[-1]]
    return mx.concatenate([whole, scales.squeeze(-1).view(mx.int8)], axis=-1)


def unpack_slots(slots: mx.array, dtype: mx.Dtype) -> mx.array:
    dim = dim_of(slots)
    scales = mx.contiguous(slots[..., dim:]).view(mx.float32)[..., None].astype(dtype)
    return (_grouped(slots[..., :dim]) * scales).flatten(-2)[..., :dim]


def unpacking(
    attention: Callable[..., mx.array],
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    layout: Layout,
    past: int,
    scale: float,
    window: int | None,
    sinks: mx.array | None,
    *extras: object,
) -> mx.array:
    """An attention that takes no packed slots, a key head at a time, so that little is unpacked."""
    first = max(0, past + 1 - window) if window else 0
    group, outputs = queries.shape[1] // keys.shape[1], list[mx.array]()
    for head in range(keys.shape[1]):
        own = slice(head * group, (head + 1) * group)
        stored = [s[:, head : head + 1, first : past + layout.nodes] for s in (keys, values)]
        stored = mx.depends(stored, outputs[-1:] or [queries])  # or all are unpacked at the start
        k, v = (unpack_slots(slots, queries.dtype) for slots in stored)
        rest = layout, past - first, scale, window, None if sinks is None else sinks[own]
        outputs.append(attention(queries[:, own], k, v, *rest, *extras))
    return mx.concatenate(outputs, axis=1)


def _grouped(x: mx.array) -> mx.array:
    if spare := -x.shape[-1] % GROUP:
        x = mx.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, spare)])
    return mx.unflatten(x, -1, (-1, GROUP))
