"""How a row's logits become the target's choice of token."""

import hashlib
import math
import secrets
import struct
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ..backends import Backend
from ..tree import Path
from .grammar import Grammar, Latch
from .limits import Limit
from .processors import Penalties, mask
from .settings import Sampling

# Below this, no noise outweighs the smallest gap between two float32 logits of ordinary size.
GREEDY_BELOW = 1e-9


class Sampler:
    """One sequence's choices.

    The choice is the argmax of the logits plus Gumbel noise, which is an exact draw from their
    softmax. The noise depends only on (seed, choice index, position, token id). So a row chooses
    what plain decoding would choose there, whatever the tree and the batch around it.
    """

    def __init__(
        self,
        sampling: Sampling,
        choice: int = 0,
        prompt: Sequence[int] = (),
        grammar: Grammar | None = None,
        limits: Sequence[Limit] = (),
    ) -> None:
        self.sampling = sampling
        self.is_greedy = sampling.temperature < GREEDY_BELOW
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        self._stream = struct.pack("<qq", seed, choice)
        self._latch = Latch(grammar, grammar.trigger) if grammar and grammar.trigger else None
        self.guide = grammar.new_guide() if grammar and not self._latch else None
        self._penalties = Penalties(sampling, prompt) if sampling.has_penalties else None
        self._limits = limits

    @property
    def needs_paths(self) -> bool:
        return bool(self.guide or self._penalties or self._limits)

    def valid(self, tokens: list[int]) -> list[int]:
        """Of an accepted path. Rows that follow a grammar's trigger lacked its mask."""
        return tokens[: self._latch.num_free(tokens)] if self._latch and tokens[1:] else tokens

    def advance(self, tokens: Sequence[int]) -> None:
        """Take in tokens that the reply has gained."""
        if self.guide:
            self.guide.advance(tokens)
        elif self._latch and (guide := self._latch.advance(tokens)):
            self.guide, self._latch = guide, None
        if self._penalties:
            self._penalties.advance(tokens)
        for limit in self._limits:
            limit.advance(tokens)

    def scores(
        self,
        backend: Backend,
        logits: mx.array,
        positions: Sequence[int],
        paths: Sequence[Path] = (),
    ) -> mx.array:
        """Scores whose argmax is the choice, for rows that predict the tokens at `positions`.

        `paths` has each row's guesses beyond the reply. A drafter that has none to give does
        without penalties and masks.
        """
        if paths and self._penalties:
            logits = self._penalties.apply(logits, paths)
        if paths:
            logits = mask(backend, logits, self.guide, self._limits, paths)
        if self.is_greedy:
            return logits
        return self.perturbed(backend, logits, self.keys(positions))

    def keys(self, positions: Sequence[int]) -> mx.array:
        """[positions, 2]: what the noise at each depends on."""
        return mx.array(np.frombuffer(b"".join(map(self._key, positions)), "<u4").reshape(-1, 2))

    def perturbed(self, backend: Backend, logits: mx.array, keys: mx.array) -> mx.array:
        s = self.sampling
        top_k = s.top_k if s.top_k < logits.shape[-1] else 0
        return backend.perturb(logits, keys, s.temperature, top_k, s.top_p, s.min_p)

    def penalised(self, logits: mx.array) -> mx.array:
        """Apply the reply's own penalties, for a drafter whose rows have no one path."""
        return self._penalties.apply(logits, [()] * len(logits)) if self._penalties else logits

    def shift(self, token: int, path: Path) -> float:
        """Return the penalties on one token, for a drafter that has only a few of them."""
        return self._penalties.shift(token, path) if self._penalties else 0.0

    def noise(self, position: int, tokens: Sequence[int]) -> list[float]:
        """What `scores` adds to these tokens' logits, for a drafter that has only a few of them."""
        low, high = struct.unpack("<II", self._key(position))
        bits = (_mix(_mix(token ^ low) + high & 0xFFFFFFFF) for token in tokens)
        uniforms = (((word >> 1) + 0.5) * 2.0**-31 for word in bits)
        return [-self.sampling.temperature * math.log(-math.log1p(-u)) for u in uniforms]

    def _key(self, position: int) -> bytes:
        return hashlib.blake2b(self._stream + struct.pack("<q", position), digest_size=8).digest()


def _mix(h: int) -> int:
    """MurmurHash3's 32-bit finaliser, as the back ends have it."""
    h = (h ^ h >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    h = (h ^ h >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return h ^ h >> 16
