"""Launches the convolution and the recurrence of Gated DeltaNet and Mamba-2 layers."""

import mlx.core as mx

from .launch import LANES, MIN_SIZE, launch, padded, simd_groups
from .tables import MAX_NODES, SLOTS, Layout, parent_table, visit_table

MAX_KEY_DIM = 256  # beyond it, the slots outgrow a thread's registers

Pending = tuple[mx.array, mx.array, mx.array, mx.array]


def convolve_fits(weight: mx.array) -> bool:
    channels, kernel_size = weight.shape
    return channels >= MIN_SIZE and kernel_size > 1


def convolve(
    x: mx.array, history: mx.array, weight: mx.array, bias: mx.array | None, layout: Layout
) -> tuple[mx.array, mx.array]:
    nodes, channels = x.shape
    y, trail = launch(
        "convolve",
        {
            "T": x.dtype,
            "CHANNELS": channels,
            "KERNEL_SIZE": weight.shape[1],
            "BIASED": bias is not None,
        },
        {
            "x": x,
            "history": history,
            "weight": weight,
            "bias": weight if bias is None else bias,
            "parents": parent_table(layout.tree.parents),
        },
        {"y": (x.shape, x.dtype), "trail": ((len(history) + nodes, channels), x.dtype)},
        grid=(channels, nodes, 1),
        threadgroup=(min(channels, 256), 1, 1),
    )
    return y, trail


def fold_fits(state: mx.array) -> bool:
    heads, value_dim, key_dim = state.shape
    return heads * value_dim >= MIN_SIZE and MIN_SIZE <= key_dim <= MAX_KEY_DIM


def recur_fits(state: mx.array, layout: Layout) -> bool:
    return fold_fits(state) and layout.nodes <= MAX_NODES


def recur(
    state: mx.array,
    pending: Pending | None,
    q: mx.array,
    k: mx.array,
    v: mx.array,
    g: mx.array,
    beta: mx.array | None,
    layout: Layout,
) -> tuple[mx.array, mx.array, mx.array]:
    y, folded, u = _recur(state, pending, q, k, v, g, beta, layout.tree.parents)
    return y, folded, u


def fold(state: mx.array, pending: Pending) -> mx.array:
    """The recurrence over a tree of no nodes."""
    g, u, k, _ = pending
    return _recur(state, pending, k, k, u, g, None, ())[1]


def _recur(
    state: mx.array,
    pending: Pending | None,
    q: mx.array,
    k: mx.array,
    v: mx.array,
    g: mx.array,
    beta: mx.array | None,
    parents: tuple[int, ...],
) -> list[mx.array]:
    """What is absent is never read. An array of its type stands in, so one build serves all."""
    heads, value_dim, key_dim = state.shape
    visits = visit_table(parents or (-1,))
    old_g, old_u, old_k, path = pending or (g, state, k, visits)
    return launch(
        "recur",
        {
            "T": q.dtype,
            "HEADS": heads,
            "KEY_HEADS": k.shape[1],
            "VALUE_DIM": value_dim,
            "KEY_DIM": key_dim,
            "SLOTS": SLOTS,
        },
        {
            "state": state,
            "old_g": padded(old_g),
            "old_u": old_u,
            "old_k": old_k,
            "path": path,  # often short, and a second build costs less than padding in every layer
            "path_length": path.size if pending else 0,
            "q": q,
            "k": k,
            "v": v,
            "g": padded(g),
            "beta": padded(g if beta is None else beta),
            "has_beta": int(beta is not None),
            "visits": visits,
            "nodes": len(parents),
        },
        {"y": (v.shape, q.dtype), "folded": (state.shape, mx.float32), "u": (v.shape, mx.float32)},
        grid=(LANES, heads * value_dim, 1),
        threadgroup=simd_groups(heads * value_dim, 4),
    )
