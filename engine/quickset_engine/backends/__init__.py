"""The hardware: ops that a kernel may replace, and the choice between kernel and reference."""

import sys
from pathlib import Path

import mlx.core as mx

from .backend import GPU, OPS, Backend, Traits
from .cpu import cpu_backend, traits_with
from .layout import Layout
from .machine import on_cpu
from .metal import metal_backend

__all__ = ["Backend", "Layout", "Traits", "load_backend", "planned_traits"]


def load_backend(kernels: str, home: Path) -> Backend:
    """The best one for this device, or with `kernels="reference"` the one of plain MLX ops."""
    if not on_cpu():
        has_kernels = kernels == "auto" and mx.metal.is_available()
        return metal_backend(home) if has_kernels else Backend(traits=GPU)
    mx.disable_compile()  # it would run the C++ compiler in the middle of a request
    return cpu_backend(home) if kernels == "auto" and sys.platform == "linux" else Backend()


def planned_traits(kind: str | None = None) -> Traits:
    """Of "metal" or "cpu" with all its kernels, or of this machine's kind. Nothing is built."""
    is_cpu = kind == "cpu" if kind else on_cpu()
    return traits_with(OPS) if is_cpu else metal_backend().traits
