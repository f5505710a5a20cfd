"""Logits processors, which go by each row's own path: penalties, bias and masks."""

import math
import sys
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ..backends import Backend
from ..tree import Path
from .grammar import Guide, Mask
from .limits import Limit
from .settings import Sampling


class Penalties:
    """Penalties and bias. Only a few tokens have any, so only their columns are touched.

    Presence and frequency count the reply, as OpenAI's do. Repetition also counts the prompt, as
    Hugging Face's does, or a window as llama.cpp's does. Each row adds the guesses on its own path
    to those counts.
    """

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        self._counts: Counter[int] = Counter()
        self._prompt = np.unique(np.array(prompt if sampling.repetition_penalty != 1 else [], int))
        window = sampling.repetition_window
        self._recent = None if window is None else deque(prompt, min(window, sys.maxsize))
        self._biased = np.array(list(sampling.logit_bias), int)
        self._bias = np.array(list(sampling.logit_bias.values()), np.float32)

    def advance(self, tokens: Sequence[int]) -> None:
        self._counts.update(tokens)
        if self._recent is not None:
            self._recent.extend(tokens)

    def shift(self, token: int, path: Path) -> float:
        """Return what is added to one token's logit after a path. Repetition scales it besides."""
        s, count = self._sampling, self._counts[token] + path.count(token)
        penalty = s.frequency_penalty * count + s.presence_penalty * bool(count)
        return s.logit_bias.get(token, 0.0) - penalty

    def apply(self, logits: mx.array, paths: Sequence[Path]) -> mx.array:
        s = self._sampling
        written = np.fromiter(self._counts, int)
        guessed = np.array([token for path in paths for token in path], int)
        ids = np.unique(np.concatenate([self._prompt, self._biased, written, guessed]))

        counts = np.zeros((len(paths), len(ids)), np.float32)
        counts[:, ids.searchsorted(written)] = list(self._counts.values())
        rows = np.repeat(np.arange(len(paths)), [len(path) for path in paths])
        np.add.at(counts, (rows, ids.searchsorted(guessed)), 1)
        seen = counts > 0
        shifts = -s.frequency_penalty * counts - s.presence_penalty * seen.astype(np.float32)
        shifts[:, ids.searchsorted(self._biased)] += self._bias
        seen[:, ids.searchsorted(self._prompt)] = True
        if self._recent is not None:
            recent, size = np.array(self._recent, int), s.repetition_window or 0
            for row, path in enumerate(paths):
                tokens = np.concatenate([recent, np.array(path, int)])
                seen[row] = np.isin(ids, tokens[max(0, len(tokens) - size) :])

        if not (known := ids.searchsorted(logits.shape[-1])):  # a drafter may have fewer tokens
            return logits
        logits = logits.astype(mx.float32)  # a small penalty would vanish in 16 bits
        columns = mx.array(ids[None, :known], mx.int32)
        values = mx.take_along_axis(logits, columns, axis=1)
        if s.repetition_penalty != 1:
            factors = mx.array(np.where(seen[:, :known], s.repetition_penalty, 1), mx.float32)
            values = mx.where(values > 0, values / factors, values * factors)
        return mx.put_along_axis(logits, columns, values + mx.array(shifts[:, :known]), axis=1)


def mask(
    backend: Backend,
    logits: mx.array,
    guide: Guide | None,
    limits: Sequence[Limit],
    paths: Sequence[Path],
) -> mx.array:
    def row(path: Path) -> Mask:
        tokens = guide.allowed(path) if guide else np.ones(logits.shape[-1], np.bool_)
        for limit in limits:
            tokens = limit.narrow(path, tokens) if limit.binds(path) else tokens
        return tokens[: logits.shape[-1]]

    if not (guide or any(limit.binds(path) for limit in limits for path in paths)):
        return logits
    allowed: Any = np.stack([row(path) for path in paths])
    logits = logits[:, : allowed.shape[1]]  # a config may not say how far the logits are padded
    if backend.traits.fast_select:
        return mx.where(mx.array(allowed), logits, -math.inf)
    return logits + mx.array(np.where(allowed, np.float32(0), np.float32(-math.inf)))
