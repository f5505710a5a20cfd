"""How many threads the kernels should use."""

import math
import os
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    """The physical cores that this process may run on, within its container's CPU quota."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    cores = len(cpus)
    with suppress(OSError):
        siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({Path(siblings.format(cpu)).read_text() for cpu in cpus})
    with suppress(OSError, ValueError):  # no quota reads "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores
