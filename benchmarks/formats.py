"""Plain decoding in each format of weights, beside the rate at which this machine reads memory.

All take turns token by token, so that a change of load hits them alike. It needs 15 GB, and most
of its minutes go to MLX's quantising into 4-bit floats.
Usage: python benchmarks/formats.py [MODEL]
"""

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from quickset_cpu.cores import usable_cores
from quickset_engine.backends import Backend, load_backend
from quickset_engine.checkpoints import Checkpoint
from quickset_engine.loading.catalog import DEFAULT_MODEL, find
from quickset_engine.models import Segment, load_model
from quickset_engine.models.build import lazy_module
from quickset_engine.options import default_home
from quickset_engine.tree import Tree

TOKENS = 64
FORMATS = {f"{bits} bits": (64, bits, "affine") for bits in (4, 2, 3, 5, 6, 8)}
FORMATS |= {"mixed": (64, 3, "affine"), "mxfp4": (32, 4, "mxfp4"), "nvfp4": (16, 4, "nvfp4")}
FORMATS |= {"mxfp8": (32, 8, "mxfp8"), "16 bits": (0, 0, "")}
WIDER = "v_proj", "down_proj"  # have 6 bits in the mix

Job = tuple[int, Callable[[], object]]  # the bytes that it reads


class Formatted(Checkpoint):
    def __init__(self, name: str, format: str) -> None:
        found = find(name)
        super().__init__(found.name, found.path)
        self._format = format

    @property
    def bits(self) -> int | None:
        return FORMATS[self._format][1] or None

    def build(self) -> Any:
        model = lazy_module(self)
        if self.bits:
            nn.quantize(model, class_predicate=self._packing)
        return model

    def _packing(self, path: str, layer: nn.Module) -> Any:
        group, bits, mode = FORMATS[self._format]
        bits = 6 if self._format == "mixed" and path.endswith(WIDER) else bits
        return hasattr(layer, "to_quantized") and {"group_size": group, "bits": bits, "mode": mode}


def decoding(checkpoint: Formatted, backend: Backend) -> Job:
    before = mx.get_active_memory()
    model = load_model(checkpoint, backend, Formatted.build)
    assert not model.no_trees, model.no_trees
    cache, tokens = model.new_cache(), [1]

    def step() -> None:
        (logits,) = model.forward([Segment(cache, Tree.chain(tokens[-1:]), 1)])
        tokens.append(backend.top(logits, 1)[0].item())
        cache.commit([0])

    return mx.get_active_memory() - before, step


def reading() -> Job:
    parts = [np.ones(1 << 27, np.uint32) for _ in range(usable_cores())]
    pool = ThreadPoolExecutor(len(parts))
    return sum(part.nbytes for part in parts), lambda: list(pool.map(np.max, parts))


def main(name: str = DEFAULT_MODEL) -> None:
    backend = load_backend("auto", default_home())
    mx.set_cache_limit(backend.traits.buffer_cache)
    jobs = {format: decoding(Formatted(name, format), backend) for format in FORMATS}
    jobs["memory"], times = reading(), defaultdict(list)
    for _ in range(TOKENS):
        for format, (_, job) in jobs.items():
            time.sleep(0.003)  # until the kernels' threads have stopped spinning
            start = time.perf_counter()
            job()
            times[format].append(time.perf_counter() - start)
    rates = {format: size / median(times[format]) for format, (size, _) in jobs.items()}
    for format, rate in rates.items():
        size = jobs[format][0]
        print(
            f"{format}: {size / 1e9:.2f} GB, {rate / size:.1f} tokens/s, {rate / 1e9:.1f} GB/s,"
            f" {rate / rates['memory']:.0%} of the limit, {rate / rates['4 bits']:.2f} of 4 bits'"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
