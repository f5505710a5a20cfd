"""What the engine needs to know about the hardware that it runs on."""

import ctypes
import gc
import hashlib
import os
import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx
import psutil

import quickset_cpu
import quickset_metal
from quickset_cpu.cores import usable_cores

AMPLY_FREE = 4 << 30
SOURCES = [
    Path(__file__).parents[1],
    *map(Path, [*quickset_cpu.__path__, *quickset_metal.__path__]),
]


def on_cpu() -> bool:
    return bool(mx.default_device() == mx.cpu)


def device() -> str:
    return f"{'CPU' if on_cpu() else 'GPU'}, {mx.device_info().get('architecture')}"


def describe() -> str:
    device = mx.device_info().get("device_name", platform.processor())
    cores = f", {usable_cores()} cores" if on_cpu() else ""
    return f"{platform.system()} {platform.machine()}, {device}{cores}"


def versions() -> str:
    return ", ".join(f"{name} {version(name)}" for name in ("quickset", "mlx", "mlx-lm"))


@cache  # a model that is loaded again runs the code that was imported, whatever is on disk by then
def build() -> str:
    """Return a digest of the code that computes a pass, which changes more often than a version."""
    digest = hashlib.sha256(versions().encode())
    for folder in SOURCES:
        for path in sorted(folder.rglob("*")):
            if path.suffix in (".py", ".cpp", ".h", ".metal"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def safe_memory() -> int:
    """Bytes that leave room for the system and the user's other programs."""
    if working_set := _working_set():
        return int(0.9 * working_set)
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in "memory.max", "memory/memory.limit_in_bytes":  # of a container
        with suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup", limit).read_text()))
    return int(0.75 * total)


def room_for_prefixes(held: int, is_limited: bool) -> int:
    """Return the bytes that cached prefixes may take now, given that they hold so many.

    They leave a fifth of the memory available. On a desktop's shared memory they also keep to an
    eighth of it, unless the user has set a limit.
    """
    memory = psutil.virtual_memory()
    room = held + memory.available - min(memory.total // 5, AMPLY_FREE)
    return int(max(0, room if is_limited or on_cpu() else min(room, memory.total // 8)))


def limit_memory(limit: int, buffer_cache: int, wire: bool) -> None:
    """Bound MLX's cache of freed buffers. `wire` keeps macOS from paging the GPU's buffers out."""
    mx.set_cache_limit(buffer_cache)
    if wire and (working_set := _working_set()):
        with suppress(RuntimeError, ValueError):  # before macOS 15
            mx.set_wired_limit(min(limit, working_set))


def _working_set() -> int:
    return int(mx.device_info().get("max_recommended_working_set_size", 0))


def memory_in_use() -> dict[str, int]:
    """MLX's counters, which any thread may read."""
    return {
        "mlx_active": mx.get_active_memory(),
        "mlx_cached": mx.get_cache_memory(),
        "mlx_peak": mx.get_peak_memory(),
    }


def free_memory() -> None:
    """Give the system back what nothing refers to any more."""
    # Each layer that was ever built drew its first weights from this key, lazily: a growing graph.
    mx.eval(*mx.random.state)  # type: ignore[misc]
    gc.collect()
    mx.clear_cache()
    with suppress(AttributeError):  # only glibc has it, and only glibc needs it
        ctypes.CDLL(None).malloc_trim(0)


def release_thread() -> None:
    """Free MLX's state for a thread that is about to end.

    Left to the thread's own exit, that races with the interpreter's and can abort the process.
    """
    mx.clear_streams()
