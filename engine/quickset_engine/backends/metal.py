"""The ops for an Apple GPU: a Metal kernel where it has proved right and faster, else MLX's own."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx

import quickset_metal

from . import packed
from .backend import GPU, Backend
from .checks import TOLERANCES, Op
from .prefill import FUSED_DIMS, Prefill, fused_attention
from .races import Races
from .sampling_variants import Perturb, Top
from .trials import Trial, run_trial
from .variants import Attention, Convolution, Dispatch, Fold, Recurrence, Variant

log = logging.getLogger(__name__)

MATCHERS: dict[str, Callable[..., Dispatch]] = {
    "attention": Attention.match,
    "convolve": Convolution.match,
    "recur": Recurrence.match,
    "fold": Fold.match,
    "perturb": Perturb.match,
    "top": Top.match,
}


def metal_backend(home: Path | None = None) -> Backend:
    """With a `home`, each race is run once and its outcome kept there."""
    plain = Backend("metal", replace(GPU, fused_dims=FUSED_DIMS))
    races = Races(home / "races") if home else None
    ops: dict[str, Any] = {
        name: _Chooser(
            name, match, getattr(quickset_metal, name), getattr(plain, name), plain, races
        )
        for name, match in MATCHERS.items()
    }
    prefill = _Chooser("prefill", Prefill.match, fused_attention, plain.attention, plain, None)

    def otherwise(queries: mx.array, keys: mx.array, *rest: Any) -> Any:
        if packed.is_packed(keys):
            return packed.unpacking(prefill, queries, keys, *rest)
        return prefill(queries, keys, *rest)

    ops["attention"].otherwise = otherwise
    for dtype in TOLERANCES:
        plain.trials.last_calls.append(partial(ops["perturb"].trial, Perturb(dtype)))
        plain.trials.last_calls.append(partial(ops["top"].trial, Top(dtype)))
    return replace(plain, **ops)


class _Chooser:
    """One op, which goes by the trial of each call's variant."""

    def __init__(
        self,
        name: str,
        match: Callable[..., Dispatch],
        kernel: Op,
        reference: Op,
        plain: Backend,
        races: Races | None,
    ) -> None:
        self._name, self._match, self._kernel, self._reference = name, match, kernel, reference
        self._trials, self._fallbacks, self._races = plain.trials, plain.fallbacks, races
        self.otherwise = reference

    def __call__(self, *args: Any) -> Any:
        variant, size = self._match(*args)
        trial = variant and self.trial(variant)
        return (self._kernel if trial and size and trial.favours(size) else self.otherwise)(*args)

    def trial(self, variant: Variant) -> Trial | None:
        if (trial := self._trials.done.get(variant)) or not self._trials.is_open:
            return trial
        raced = self._races.load(variant) if self._races else {}
        trial = run_trial(self._name, variant, self._kernel, self._reference, raced)
        self._trials.done[variant] = trial
        mx.clear_cache()
        if trial.failure:
            self._fallbacks[self._name] = cause = f"{variant}: {trial.failure}"
            log.warning(
                "The %s kernel failed its check, so its reference runs: %s", self._name, cause
            )
        elif self._races and raced != (ms := {str(size): t for size, t in trial.timings.items()}):
            self._races.save(variant, ms)
        return trial
