"""The reference ops of a decoder layer, apart from attention."""

from collections.abc import Sequence

import mlx.core as mx
from mlx_lm.models import activations

from .layout import Layout

rms_norm = mx.fast.rms_norm
swiglu = activations.swiglu


class Matrix:
    """A weight [outputs, inputs], or one for each expert. A kernel may store it in its own order.

    With `bits`, it is quantised in one of MLX's modes. `scales` has any biases too.
    """

    def __init__(
        self,
        weight: mx.array,
        scales: tuple[mx.array, ...] = (),
        bits: int = 0,
        mode: str = "affine",
    ) -> None:
        if bits:
            group = weight.shape[-1] * 32 // bits // scales[0].shape[-1]
            biases = scales[1] if mode == "affine" else None
            weight = mx.dequantize(weight, scales[0], biases, group, bits, mode)
        self._weight, self.nbytes = weight, weight.nbytes

    def apply(self, x: mx.array, bias: mx.array | None = None) -> mx.array:
        return x @ self._weight.T if bias is None else mx.addmm(bias, x, self._weight.T)

    def rows(self, ids: mx.array) -> mx.array:
        return self._weight[ids]

    def gather(self, x: mx.array, experts: mx.array, bias: mx.array | None = None) -> mx.array:
        """Multiply each of x [..., 1, inputs] by the expert that `experts` [...] names for it."""
        y = x @ self._weight[experts].swapaxes(-1, -2)
        return y if bias is None else y + bias[experts][..., None, :]


def move_slots(buffer: mx.array, start: int, rows: Sequence[int]) -> mx.array:
    """In a buffer [1, heads, capacity, dim], slot `start + i` gets what `start + rows[i]` has.

    Like an assignment to a slice, a kernel may change the array object that it is given.
    """
    moved = buffer[:, :, start + mx.array(list(rows))]
    return mx.slice_update(buffer, moved, mx.array([start]), [2])


def rope(
    x: mx.array,
    positions: mx.array,
    dims: int,
    traditional: bool,
    base: float | None,
    scale: float,
    freqs: mx.array | None,
) -> mx.array:
    """Rotate x [1, heads, rows, dim], each row by its own position."""
    # MLX takes one offset per batch item, so the rows pose as the batch.
    batch = x.swapaxes(0, 2)
    turned = mx.fast.rope(
        batch, dims, traditional=traditional, base=base, scale=scale, offset=positions, freqs=freqs
    )
    return turned.swapaxes(0, 2)


def convolve(
    x: mx.array, history: mx.array, weight: mx.array, bias: mx.array | None, layout: Layout
) -> tuple[mx.array, mx.array]:
    """Return SiLU of a depthwise convolution along each node's path, and the history with x.

    x is [nodes, channels] and weight [channels, kernel_size], whose last is the node's own. The
    others are its ancestors', and beyond the root those of `history` [kernel_size - 1, channels].
    """
    trail = mx.concatenate([history, x])
    windows = trail[layout.windows(weight.shape[1])]
    y = (windows.astype(mx.float32) * weight.T).sum(axis=1)
    y = y if bias is None else y + bias
    return (y * mx.sigmoid(y)).astype(x.dtype), trail


# What a pass recorded for each node, and the accepted path through them:
# g [nodes, heads], u [nodes, heads, value_dim], k [nodes, key_heads, key_dim], path [length].
Pending = tuple[mx.array, mx.array, mx.array, mx.array]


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
    """Fold in the pending path, then run every node on from its parent's state:

        S = g * S_parent + u k^T        y = S q

    Gated DeltaNet has u = beta * (v - g * S_parent k). Mamba-2 has no beta, and u = v.

    state is [heads, value_dim, key_dim], and g and beta [nodes, heads]: all float32. v is
    [nodes, heads, value_dim], and may have q's type if there is a beta.
    q and k are [nodes, key_heads, key_dim], and neighbouring heads share a key head.
    Returns y in q's type, the folded state, and u. The nodes' own states are not kept.
    """
    state = fold(state, pending) if pending else state
    queries, keys = (_per_head(x, state) for x in (q, k))
    states, ys, us = {-1: state}, [], []
    for node, parent in enumerate(layout.tree.parents):
        decayed, u = states[parent] * g[node, :, None, None], v[node]
        if beta is not None:
            u = beta[node, :, None] * (u - (decayed * keys[node]).sum(axis=-1))
        states[node] = decayed + u[..., None] * keys[node]
        ys.append((states[node] * queries[node]).sum(axis=-1))
        us.append(u)
    return mx.stack(ys).astype(q.dtype), state, mx.stack(us)


def fold(state: mx.array, pending: Pending) -> mx.array:
    """Return the state after the rows of the pending path."""
    *records, path = pending
    g, u, k = (record[path] for record in records)
    keys = _per_head(k, state)
    for step in range(path.size):
        state = state * g[step, :, None, None] + u[step, ..., None] * keys[step]
    return state


def _per_head(x: mx.array, state: mx.array) -> mx.array:
    return mx.repeat(x.astype(mx.float32), state.shape[0] // x.shape[1], axis=1)[:, :, None]
