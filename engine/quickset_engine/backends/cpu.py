"""Builds the CPU kernels, and takes each one that passes its check."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from quickset_cpu import BuildError, CpuKernels

from ..errors import one_line
from . import checks
from .backend import OPS, Backend, Traits
from .ops.attention import two_way_by_causal

log = logging.getLogger(__name__)


def cpu_backend(home: Path) -> Backend:
    try:
        built = CpuKernels(home / "kernels")
    except (BuildError, ImportError, OSError) as error:
        log.warning("No CPU kernels, so decoding will be very slow: %s", one_line(error))
        return Backend(fallbacks=dict.fromkeys(OPS, one_line(error)))
    attention = partial(two_way_by_causal, built.ops["attention"])
    return with_kernels(built.name, built.ops | {"attention": attention})


def with_kernels(backend_name: str, kernels: Mapping[str, Callable[..., Any]]) -> Backend:
    """Take each kernel that agrees with its reference, and keep the reference for the rest."""
    backend = Backend(backend_name)
    passed: dict[str, Any] = {}
    for name, kernel in kernels.items():
        try:
            checks.check(name, kernel, getattr(backend, name), passed.get("matrix", backend.matrix))
        except checks.FAILURES as error:
            backend.fallbacks[name] = cause = one_line(error)
            log.warning("The %s kernel failed its check, so its reference runs: %s", name, cause)
        else:
            passed[name] = kernel
    return replace(backend, traits=traits_with(passed), **passed)


def traits_with(kernels: Collection[str]) -> Traits:
    return Traits(
        prefill_rows=192 if "matrix" in kernels else Traits.prefill_rows,
        fused_attention="attention" in kernels,
        fused_layers="dense_blocks" in kernels and "move_slots" in kernels,
        packs_weights="matrix" in kernels,
        eval_after=(1, 6),
    )
