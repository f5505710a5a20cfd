"""The ops that a kernel may replace, and the choice between kernel and reference."""

import sys
from pathlib import Path

import mlx.core as mx

from .backend import Ops, on_cpu
from .cpu import cpu_ops
from .layout import Layout
from .metal import metal_ops

__all__ = ["Layout", "Ops", "load_ops", "on_cpu"]


def load_ops(kernels: str, home: Path) -> Ops:
    """The best ops for this device, or with `kernels="reference"` the plain ones."""
    if on_cpu():
        mx.disable_compile()  # it would run the C++ compiler in the middle of a request
    if kernels == "auto" and on_cpu() and sys.platform == "linux":
        return cpu_ops(home)
    if kernels == "auto" and not on_cpu() and mx.metal.is_available():
        return metal_ops()
    return Ops()
