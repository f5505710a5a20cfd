"""The hardware: ops that a kernel may replace, and the choice between kernel and reference."""

import sys
from pathlib import Path

import mlx.core as mx

from .backend import GPU, OPS, Backend, Traits
from .cpu import cpu_backend, traits_with
from .machine import on_cpu
from .metal import metal_backend
from .ops.attention import AttentionMetadata
from .ops.layout import Layout


def load_backend(kernels: str, home: Path) -> Backend:
    """Return the best back end for this device, or with `kernels="reference"` plain MLX ops."""
    if not on_cpu():
        has_kernels = kernels == "auto" and mx.metal.is_available()
        return metal_backend(home) if has_kernels else Backend(traits=GPU)
    mx.disable_compile()  # it would run the C++ compiler in the middle of a request
    return cpu_backend(home) if kernels == "auto" and sys.platform == "linux" else Backend()


def planned_traits(kind: str | None = None, kernels: str = "auto") -> Traits:
    """Return the traits of "metal", "cpu" or this machine's back end, without building it."""
    if kind == "cpu" if kind else on_cpu():
        return traits_with(OPS) if kernels == "auto" else Traits()
    return metal_backend().traits if kernels == "auto" else GPU
