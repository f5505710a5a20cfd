"""What a request asks of sampling, and what a model's makers recommend."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import RequestError, one_line

log = logging.getLogger(__name__)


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
    repetition_window: int | None = None  # the latest tokens that repetition counts; None: all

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
            ("repetition_window", (self.repetition_window or 0) >= 0, "0 or more"),
        ):
            if not valid:
                raise RequestError(f"{name} must be {expected}, not {getattr(self, name)}", name)
        if not all(abs(bias) <= 100 for bias in self.logit_bias.values()):
            raise RequestError("each logit_bias must be between -100 and 100", "logit_bias")

    @property
    def has_penalties(self) -> bool:
        shifts = self.presence_penalty or self.frequency_penalty or self.logit_bias
        return bool(shifts) or self.repetition_penalty != 1


def recommended(config: Mapping[str, Any], preset: Mapping[str, Any] | None = None) -> Sampling:
    """Return what a model's generation config asks for, else `preset`, else a plain draw."""
    key = "presence_penalty"  # transformers does not know it, so a preset's holds in any case
    plain = Sampling(temperature=1.0, presence_penalty=(preset or {}).get(key, 0.0))
    usual = _stated(preset or {})
    try:
        return replace(plain, **_stated(config) or usual)
    except (TypeError, ValueError) as error:
        log.warning("Ignoring the sampling in generation_config.json: %s", one_line(error))
    return replace(plain, **usual)


def _stated(config: Mapping[str, Any]) -> dict[str, Any]:
    names = "temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty"
    kinds = dict.fromkeys(names, float)
    values = {
        name: kind(config[name])
        for name, kind in (kinds | {"top_k": int}).items()
        if config.get(name) is not None
    }
    return values | {"temperature": 0.0} if config.get("do_sample") is False else values
