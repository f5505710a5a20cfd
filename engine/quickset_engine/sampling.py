"""How a row's logits become the target's choice of token."""

import hashlib
import math
import secrets
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from .errors import RequestError
from .ops import Ops

# Below this, no noise outweighs the smallest gap between two float32 logits of ordinary size.
GREEDY_BELOW = 1e-9


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Temperature 0 is greedy. Without a seed, each sequence draws its own."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, valid, expected in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", self.top_k >= 0, "0 or more"),
            ("top_p", 0 <= self.top_p <= 1, "between 0 and 1"),
            ("min_p", 0 <= self.min_p <= 1, "between 0 and 1"),
            ("seed", -(2**63) <= (self.seed or 0) < 2**63, "a signed 64-bit integer"),
        ):
            if not valid:
                raise RequestError(f"{name} must be {expected}, not {getattr(self, name)}", name)


class Sampler:
    """One sequence's choices.

    The choice is the argmax of the logits plus Gumbel noise, which is an exact draw from their
    softmax. The noise depends only on (seed, choice index, position, token id). So a row chooses
    what plain decoding would choose there, whatever the tree and the batch around it.
    """

    def __init__(self, sampling: Sampling, choice: int = 0) -> None:
        self.sampling = sampling
        self.is_greedy = sampling.temperature < GREEDY_BELOW
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        self._stream = struct.pack("<qq", seed, choice)

    def scores(self, ops: Ops, logits: mx.array, positions: Sequence[int]) -> mx.array:
        """Scores whose argmax is the choice, for rows that predict the tokens at `positions`."""
        if self.is_greedy:
            return logits
        keys = np.frombuffer(b"".join(map(self._key, positions)), "<u4").reshape(-1, 2)
        s = self.sampling
        top_k = s.top_k if s.top_k < logits.shape[-1] else 0
        return ops.perturb(logits, mx.array(keys), s.temperature, top_k, s.top_p, s.min_p)

    def _key(self, position: int) -> bytes:
        return hashlib.blake2b(self._stream + struct.pack("<q", position), digest_size=8).digest()
