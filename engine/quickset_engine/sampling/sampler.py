"""How a row's logits become the target's choice of token."""

import hashlib
import json
import logging
import math
import pathlib
import secrets
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np

from ..backends import Ops
from ..errors import RequestError, one_line
from ..grammar import Grammar
from ..tree import Path
from .processors import Penalties, mask

log = logging.getLogger(__name__)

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
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, valid, expected in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", self.top_k >= 0, "0 or more"),
            ("top_p", 0 <= self.top_p <= 1, "between 0 and 1"),
            ("min_p", 0 <= self.min_p <= 1, "between 0 and 1"),
            ("seed", -(2**63) <= (self.seed or 0) < 2**63, "a signed 64-bit integer"),
            ("presence_penalty", abs(self.presence_penalty) <= 2, "between -2 and 2"),
            ("frequency_penalty", abs(self.frequency_penalty) <= 2, "between -2 and 2"),
            ("repetition_penalty", 0.01 <= self.repetition_penalty <= 100, "between 0.01 and 100"),
        ):
            if not valid:
                raise RequestError(f"{name} must be {expected}, not {getattr(self, name)}", name)
        if not all(abs(bias) <= 100 for bias in self.logit_bias.values()):
            raise RequestError("each logit_bias must be between -100 and 100", "logit_bias")

    @property
    def has_penalties(self) -> bool:
        shifts = self.presence_penalty or self.frequency_penalty or self.logit_bias
        return bool(shifts) or self.repetition_penalty != 1


def recommended(folder: pathlib.Path) -> Sampling:
    """What a model's generation_config.json asks for. Where it is silent, a plain draw."""
    try:
        config = json.loads((folder / "generation_config.json").read_bytes())
        kinds = dict.fromkeys(["temperature", "top_p", "min_p", "repetition_penalty"], float)
        values: dict[str, Any] = {"temperature": 1.0}
        for name, kind in (kinds | {"top_k": int}).items():
            if config.get(name) is not None:
                values[name] = kind(config[name])
        if config.get("do_sample") is False:
            values["temperature"] = 0.0
        return Sampling(**values)
    except FileNotFoundError:
        pass
    except (AttributeError, OSError, TypeError, ValueError) as error:
        log.warning("Ignoring the sampling in generation_config.json: %s", one_line(error))
    return Sampling(temperature=1.0)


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
    ) -> None:
        self.sampling = sampling
        self.is_greedy = sampling.temperature < GREEDY_BELOW
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        self._stream = struct.pack("<qq", seed, choice)
        self.guide = grammar.new_guide() if grammar else None
        self._penalties = Penalties(sampling, prompt) if sampling.has_penalties else None
        self.needs_paths = bool(self.guide or self._penalties)

    def advance(self, tokens: Sequence[int]) -> None:
        """Take in tokens that the reply has gained."""
        if self.guide:
            self.guide.advance(tokens)
        if self._penalties:
            self._penalties.advance(tokens)

    def scores(
        self, ops: Ops, logits: mx.array, positions: Sequence[int], paths: Sequence[Path] = ()
    ) -> mx.array:
        """Scores whose argmax is the choice, for rows that predict the tokens at `positions`.

        `paths` has each row's guesses beyond the reply. A drafter that has none to give does
        without penalties and masks.
        """
        if paths and self._penalties:
            logits = self._penalties.apply(logits, paths)
        if paths and self.guide:
            logits = mask(logits, self.guide, paths)
        if self.is_greedy:
            return logits
        keys = np.frombuffer(b"".join(map(self._key, positions)), "<u4").reshape(-1, 2)
        s = self.sampling
        top_k = s.top_k if s.top_k < logits.shape[-1] else 0
        return ops.perturb(logits, mx.array(keys), s.temperature, top_k, s.top_p, s.min_p)

    def _key(self, position: int) -> bytes:
        return hashlib.blake2b(self._stream + struct.pack("<q", position), digest_size=8).digest()
