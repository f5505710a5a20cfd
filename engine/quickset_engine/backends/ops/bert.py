"""The ops of a BERT-style layer in plain MLX. Its rows are whole texts, end to end."""

from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn
import numpy as np


def gelu(x: mx.array, tanh: bool = False) -> mx.array:
    out: mx.array = nn.gelu_approx(x) if tanh else nn.gelu(x)
    return out


def add_norm(x: mx.array, y: mx.array, weight: mx.array, bias: mx.array, eps: float) -> mx.array:
    """Return the layer norm of x + y."""
    return mx.fast.layer_norm(x + y, weight, bias, eps)


def attend_texts(
    queries: mx.array, keys: mx.array, values: mx.array, lengths: Sequence[int], heads: int
) -> mx.array:
    """Let each row attend to all of its own text alone. Each array is [rows, heads * dim]."""
    is_real = np.arange(max(lengths)) < np.array(lengths)[:, None]  # [texts, longest]
    rows = mx.array(is_real.cumsum().reshape(is_real.shape) - 1)
    q, k, v = (
        mx.unflatten(x[rows], -1, (heads, -1)).swapaxes(1, 2) for x in (queries, keys, values)
    )
    mask = None if is_real.all() else mx.array(is_real.tolist())[:, None, None]
    padded = mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5, mask=mask)
    return padded.swapaxes(1, 2).reshape(is_real.size, -1)[mx.array(np.flatnonzero(is_real))]
