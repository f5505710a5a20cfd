"""Builds the CPU kernels, and takes each one that passes its check."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from quickset_cpu import CpuKernels

from ..errors import one_line
from . import checks
from .backend import Ops

log = logging.getLogger(__name__)


def cpu_ops(home: Path) -> Ops:
    try:
        built = CpuKernels(home / "kernels")
    except Exception as error:
        log.warning("No CPU kernels, so decoding will be very slow: %s", one_line(error))
        names = [field.name for field in fields(Ops) if callable(field.default)]
        return Ops(fallbacks=dict.fromkeys(names, one_line(error)))
    return with_kernels(built.name, built.ops)


def with_kernels(backend: str, kernels: Mapping[str, Callable[..., Any]]) -> Ops:
    """Take each kernel that agrees with its reference, and keep the reference for the rest."""
    ops = Ops(backend=backend)
    passed: dict[str, Any] = {}
    for name, kernel in kernels.items():
        try:
            checks.check(name, kernel, getattr(ops, name), passed.get("matrix", ops.matrix))
        except Exception as error:
            ops.fallbacks[name] = cause = one_line(error)
            log.warning("The %s kernel failed its check, so its reference runs: %s", name, cause)
        else:
            passed[name] = kernel
    return replace(ops, **passed)
