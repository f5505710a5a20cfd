"""The ops that a kernel may replace, and the choice between kernel and reference."""

import logging
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from quickset_cpu import CpuKernels

from ..errors import one_line
from . import checks, reference
from .layout import Layout

__all__ = ["Layout", "Ops", "load_ops", "with_kernels"]

log = logging.getLogger(__name__)

CPU_OPS = ("matrix", "attention", "rope", "rms_norm", "swiglu", "perturb", "top")


@dataclass(frozen=True)
class Ops:
    """One implementation of each op. `reference` documents their arguments."""

    matrix: Callable[[mx.array], reference.Matrix] = reference.Matrix
    attention: Callable[..., mx.array] = reference.attention
    rope: Callable[..., mx.array] = reference.rope
    rms_norm: Callable[..., mx.array] = reference.rms_norm
    swiglu: Callable[..., mx.array] = reference.swiglu
    perturb: Callable[..., mx.array] = reference.perturb
    top: Callable[..., tuple[mx.array, mx.array]] = reference.top

    backend: str = "reference"
    fallbacks: dict[str, str] = field(default_factory=dict)  # op -> why its kernel is not in use


def on_cpu() -> bool:
    return bool(mx.default_device() == mx.cpu)


def load_ops(kernels: str, home: Path) -> Ops:
    """The best ops for this device, or with `kernels="reference"` the plain ones."""
    if on_cpu():
        mx.disable_compile()  # it would run the C++ compiler in the middle of a request
    if kernels == "reference" or not on_cpu() or sys.platform == "darwin":
        return Ops()
    try:
        built = CpuKernels(home / "kernels")
    except Exception as error:
        log.warning("No CPU kernels, so decoding will be very slow: %s", one_line(error))
        return Ops(fallbacks=dict.fromkeys(CPU_OPS, one_line(error)))
    return with_kernels(built.name, built.ops)


def with_kernels(backend: str, kernels: Mapping[str, Callable[..., Any]]) -> Ops:
    """Take each kernel that agrees with its reference, and keep the reference for the rest."""
    ops = Ops(backend=backend)
    passed: dict[str, Any] = {}
    for name, kernel in kernels.items():
        try:
            checks.check(name, kernel, getattr(ops, name))
        except Exception as error:
            ops.fallbacks[name] = cause = one_line(error)
            log.warning("The %s kernel failed its check, so its reference runs: %s", name, cause)
        else:
            passed[name] = kernel
    return replace(ops, **passed)
