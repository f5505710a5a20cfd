"""Builds the CPU kernels, and takes each one that passes its check."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from quickset_cpu import BuildError, CpuKernels

from ..errors import LoadError, one_line
from . import checks
from .backend import Backend, Traits
from .ops.attention import two_way_by_causal

log = logging.getLogger(__name__)

# The references of these are many times slower, and their rounding depends on the other rows.
ESSENTIAL = "matrix", "block_matrix", "attention"
LAST_RESORT = "`--kernels reference` runs without the kernels, many times slower"


def cpu_backend(home: Path) -> Backend:
    """Raise `LoadError`, with the cause and the cure, unless the essential kernels work."""
    folder = home / "kernels"
    try:
        built = CpuKernels(folder)
    except (BuildError, ImportError, OSError) as error:
        cure = (
            "They need Python's headers and a C++20 compiler, which CXX can name: on Debian,"
            " `apt install g++ python3-dev`"
            if isinstance(error, BuildError)
            else "Choose a --home that can be written to, and that allows execution"
        )
        cause = one_line(error)
        raise LoadError(f"cannot build the CPU kernels: {cause}. {cure}. {LAST_RESORT}") from error
    attention = partial(two_way_by_causal, built.ops["attention"])
    backend = with_kernels(built.name, built.ops | {"attention": attention})
    for name in ESSENTIAL:
        if name in backend.fallbacks:
            raise LoadError(
                f"the CPU's {name} kernel failed its check: {backend.fallbacks[name]}. Delete"
                f" {folder}, and name another compiler in CXX. {LAST_RESORT}"
            )
    tapes = None if backend.fallbacks else built.tapes
    return replace(backend, tapes=tapes, blank_matrix=built.blank_matrix)


def with_kernels(backend_name: str, kernels: Mapping[str, Callable[..., Any]]) -> Backend:
    """Take each kernel that agrees with its reference, and keep the reference for the rest."""
    backend = Backend(backend_name)
    passed: dict[str, Any] = {}
    for name, kernel in kernels.items():
        try:
            checks.check(name, kernel, getattr(backend, name))
        except checks.FAILURES as error:
            backend.fallbacks[name] = cause = one_line(error)
            log.warning("The %s kernel failed its check, so it is not used: %s", name, cause)
        else:
            passed[name] = kernel
    return replace(backend, traits=traits_with(passed), **passed)


def traits_with(kernels: Collection[str]) -> Traits:
    return Traits(
        prefill_rows=192 if "matrix" in kernels else Traits.prefill_rows,
        fused_attention="attention" in kernels,
        moves_in_place="move_slots" in kernels,
        packs_weights="matrix" in kernels,
    )
