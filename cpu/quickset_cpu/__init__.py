"""Threaded, vectorised CPU kernels for MLX on Linux. Internal to Quickset."""

from .build import BuildError
from .kernels import CpuKernels
