"""Measures the model's own log probabilities, before any penalty, mask or temperature."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from ..backends import Backend

MAX_TOP = 20
LOWEST = -9999.0  # stands for minus infinity, which JSON cannot hold


@dataclass(frozen=True)
class Logprob:
    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens at its position, best first


def measure(backend: Backend, logits: mx.array, tokens: list[int], count: int) -> list[Logprob]:
    """Return an entry for each token, from the row of `logits` that predicts it."""
    ids, probabilities = backend.top(logits, max(count, 1))
    ids = mx.concatenate([ids, mx.array(tokens, mx.int32)[:, None]], axis=1)
    picked = mx.take_along_axis(logits, ids, axis=1).astype(mx.float32)
    # Only the best token's probability is sure not to underflow. The others follow from their gaps.
    values = picked - picked[:, :1] + mx.log(probabilities[:, :1])
    table = np.fmax(np.array(values), LOWEST).tolist()
    return [
        Logprob(row_ids[-1], row[-1], list(zip(row_ids[:count], row[:count], strict=True)))
        for row_ids, row in zip(np.array(ids).tolist(), table, strict=True)
    ]
