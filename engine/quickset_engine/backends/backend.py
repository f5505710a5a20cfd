"""The set of ops that a model runs on."""

from collections.abc import Callable
from dataclasses import dataclass, field

import mlx.core as mx

from . import reference
from .trials import Trials


@dataclass(frozen=True)
class Ops:
    """One implementation of each op. `reference` documents their arguments."""

    matrix: Callable[..., reference.Matrix] = reference.Matrix
    attention: Callable[..., mx.array] = reference.attention
    rope: Callable[..., mx.array] = reference.rope
    rms_norm: Callable[..., mx.array] = reference.rms_norm
    swiglu: Callable[..., mx.array] = reference.swiglu
    project_heads: Callable[..., list[mx.array]] = reference.project_heads
    feed_forward: Callable[..., mx.array] = reference.feed_forward
    convolve: Callable[..., mx.array] = reference.convolve
    recur: Callable[..., tuple[mx.array, mx.array, mx.array]] = reference.recur
    fold: Callable[..., mx.array] = reference.fold
    perturb: Callable[..., mx.array] = reference.perturb
    top: Callable[..., tuple[mx.array, mx.array]] = reference.top

    backend: str = "reference"
    fallbacks: dict[str, str] = field(default_factory=dict)  # op -> why its kernel is not in use
    trials: Trials = field(default_factory=Trials)


def on_cpu() -> bool:
    return bool(mx.default_device() == mx.cpu)
