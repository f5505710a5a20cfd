"""The ops for an Apple GPU: a Metal kernel where it has proved right and faster, else MLX's own."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mlx.core as mx

import quickset_metal

from .backend import GPU, Backend
from .checks import Op
from .trials import Trial, run_trial
from .variants import Attention, Convolution, Dispatch, Fold, Recurrence, Variant

log = logging.getLogger(__name__)

MATCHERS: dict[str, Callable[..., Dispatch]] = {
    "attention": Attention.match,
    "convolve": Convolution.match,
    "recur": Recurrence.match,
    "fold": Fold.match,
}


def metal_backend() -> Backend:
    plain = Backend("metal", GPU)
    choosers: dict[str, Any] = {name: _Chooser(name, plain) for name in MATCHERS}
    return replace(plain, **choosers)


class _Chooser:
    """One op, which goes by the trial of each call's variant."""

    def __init__(self, name: str, plain: Backend) -> None:
        self._name = name
        self._match = MATCHERS[name]
        self._kernel: Op = getattr(quickset_metal, name)
        self._reference: Op = getattr(plain, name)
        self._trials, self._fallbacks = plain.trials, plain.fallbacks

    def __call__(self, *args: Any) -> Any:
        variant, size = self._match(*args)
        trial = variant and (self._trials.done.get(variant) or self._try(variant))
        timing = trial and size and trial.timings.get(size)
        return (self._kernel if timing and timing.pays else self._reference)(*args)

    def _try(self, variant: Variant) -> Trial | None:
        if not self._trials.is_open:
            return None
        trial = run_trial(self._name, variant, self._kernel, self._reference)
        self._trials.done[variant] = trial
        mx.clear_cache()
        if trial.failure:
            self._fallbacks[self._name] = cause = f"{variant}: {trial.failure}"
            log.warning(
                "The %s kernel failed its check, so its reference runs: %s", self._name, cause
            )
        return trial
