"""Gives a row the same bits from MLX's GPU matmul, whatever the number of rows in a round.

MLX chooses its kernel by that number, and each kernel sums in another order. But within one
kernel a row's result does not depend on the others. So a round's rows are padded and cut to counts
that take one kernel. Those counts differ by chip and release, so each shape is tried at load.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from . import seam

Matmul = Callable[[mx.array], mx.array]

NARROW = 512  # outputs, below which a trial has too few to show a difference


class Counts(NamedTuple):
    least: int
    most: int


# The cheapest first. The last has one shape for every pass, and so one kernel.
CANDIDATES = Counts(4, 16), Counts(8, 16), Counts(8, 8)


class PinnedMatmuls:
    def __init__(self, modules: Sequence[seam.Module], dtype: mx.Dtype) -> None:
        """`dtype` is that of the activations."""
        self.is_on = False  # only during a round's pass
        self.counts: dict[Hashable, Counts] = {}  # by the form of a matrix
        self._dtype = dtype
        for module in modules:
            if isinstance(module, seam.EXPERTS):
                seam.wrap(module, "__call__", self._through_experts)
            elif isinstance(module, seam.LINEAR) and not getattr(module, "is_joined", False):
                seam.override(module, __call__=staticmethod(self.pinned(module, module.__call__)))

    def pinned(self, module: seam.Module, matmul: Matmul) -> Matmul:
        """Return a product with the module's weights, which keeps to one kernel in rounds."""
        if "weight" not in module:  # another back end's kernel has them
            return matmul
        (outputs, words), bits = module.weight.shape, getattr(module, "bits", 32)
        form = outputs, words, bits, getattr(module, "group_size", 0), "bias" in module
        if form not in self.counts:
            x = mx.random.normal((16, words * 32 // bits), self._dtype, key=mx.random.key(0))
            self.counts[form] = _steady(matmul, x, outputs)
        return partial(self._multiply, self.counts[form], matmul)

    def _multiply(self, counts: Counts, stock: Matmul, x: mx.array) -> mx.array:
        rows = x.size // x.shape[-1]
        if not (self.is_on and rows) or counts.least <= rows <= counts.most:
            return stock(x)
        parts = mx.split(x.reshape(rows, -1), list(range(counts.most, rows, counts.most)))
        y = mx.concatenate([stock(_at_least(part, counts.least)) for part in parts])
        return y[:rows].reshape(*x.shape[:-1], -1)

    def _through_experts(self, stock: Callable[..., mx.array], *args: Any, **hints: Any) -> Any:
        """Without a hint that rows are sorted, each pair of row and expert is its own product."""
        return stock(*args) if self.is_on else stock(*args, **hints)


def _at_least(x: mx.array, rows: int) -> mx.array:
    spare = rows - len(x)
    return mx.concatenate([x, mx.broadcast_to(x[:1], (spare, x.shape[1]))]) if spare > 0 else x


def _steady(matmul: Matmul, x: mx.array, outputs: int) -> Counts:
    """Find the cheapest counts between which every row of x gets the same bits."""
    for counts in CANDIDATES[:-1] if outputs >= NARROW else ():
        whole, sizes = matmul(x), range(counts.least, counts.most)
        windows = (slice(at, at + n) for n in sizes for at in (0, len(x) - n))
        if all(mx.array_equal(matmul(x[rows]), whole[rows]) for rows in windows):
            return counts
    return CANDIDATES[-1]
