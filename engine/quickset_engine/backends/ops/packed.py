"""Packs keys and values into 8 bits, and unpacks them, in plain MLX.

A slot is `dim` signed bytes, and then a float32 scale for each 64 of them. That makes it one row of
one array, so caches, blocks and files take it as they take any other.
"""

import mlx.core as mx

GROUP = 64


def is_packed(slots: mx.array) -> bool:
    return slots.dtype == mx.int8


def dim_of(slots: mx.array) -> int:
    width = slots.shape[-1]
    return width + 4 * (-width // (GROUP + 4)) if is_packed(slots) else width


def pack_slots(x: mx.array) -> mx.array:
    """Pack floats [..., dim] into int8 [..., dim + 4 * groups]."""
    groups = _grouped(x.astype(mx.float32))
    scales = mx.maximum(mx.abs(groups).max(axis=-1, keepdims=True), 1e-30) / 127
    whole = mx.round(groups / scales).astype(mx.int8).flatten(-2)[..., : x.shape[-1]]
    return mx.concatenate([whole, scales.squeeze(-1).view(mx.int8)], axis=-1)


def unpack_slots(slots: mx.array, dtype: mx.Dtype) -> mx.array:
    dim = dim_of(slots)
    scales = mx.contiguous(slots[..., dim:]).view(mx.float32)[..., None].astype(dtype)
    return (_grouped(slots[..., :dim]) * scales).flatten(-2)[..., :dim]


def _grouped(x: mx.array) -> mx.array:
    if spare := -x.shape[-1] % GROUP:
        x = mx.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, spare)])
    return mx.unflatten(x, -1, (-1, GROUP))
