"""What the engine needs to know about the hardware that it runs on."""

import platform
from collections.abc import Sequence
from importlib.metadata import version

import mlx.core as mx

from quickset_cpu.cores import usable_cores

from .budget import MAX_ROWS
from .ops import on_cpu

BUFFER_CACHE_BYTES = 128 << 20


def describe() -> str:
    device = mx.device_info().get("device_name", platform.processor())
    cores = f", {usable_cores()} cores" if on_cpu() else ""
    return f"{platform.system()} {platform.machine()}, {device}{cores}"


def versions() -> str:
    return ", ".join(f"{name} {version(name)}" for name in ("quickset", "mlx", "mlx-lm"))


def row_counts(cpu: bool, experts: bool) -> Sequence[int]:
    """The sizes of pass to choose from.

    A GPU multiplies dense weights in whole tiles, so part of a tile costs no less than all of it.
    Each row costs something on the CPU, and wherever it brings its own experts.
    """
    return range(1, MAX_ROWS + 1) if cpu or experts else (1, 8, 16, 32)


def prefill_chunk() -> int:
    """Rows that keep the device busy, yet leave room for rounds and cancellations between."""
    return 192 if on_cpu() else 1024


def release_thread() -> None:
    """Free MLX's state for a thread that is about to end.

    Left to the thread's own exit, that races with the interpreter's and can abort the process.
    """
    mx.clear_streams()


def bound_buffer_cache() -> None:
    """MLX would otherwise keep freed buffers until they fill most of the memory."""
    mx.set_cache_limit(BUFFER_CACHE_BYTES if on_cpu() else 8 * BUFFER_CACHE_BYTES)
