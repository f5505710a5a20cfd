"""Checks a kernel against its reference on a model's own shapes, and times the two.

A variant is what a model fixes: head counts, dimensions and types. It compiles once. A size is what
changes from call to call, rounded to one that was timed.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import mlx.core as mx

from ..errors import one_line
from . import checks
from .checks import Op

# Of the largest value. Newer GPUs run MLX's own float32 matmul at a lower precision.
LEAST_TOLERANCE = 5e-3
CALLS, RUNS = 4, 3


Args = tuple[Any, ...]


class Size(NamedTuple):
    rows: int
    keys: int = 0
    is_chain: bool = False  # MLX has faster attention for those
    case: str = ""  # of sampling: the filter

    def __str__(self) -> str:
        rows = f"{self.rows} row{'s' * (self.rows > 1)}{' in a chain' * self.is_chain}"
        return ", ".join(filter(None, (rows, f"{self.keys} keys" * bool(self.keys), self.case)))


class Variant(Protocol):
    def sizes(self) -> list[Size]: ...

    def sample(self, size: Size) -> Args:
        """Return arguments as a pass of that size has them."""

    def corners(self) -> Iterator[Args]:
        """Yield small, ragged arguments, which reach the branches that the samples do not."""


class Timing(NamedTuple):
    kernel_ms: float
    reference_ms: float

    @property
    def pays(self) -> bool:
        return self.kernel_ms < self.reference_ms


@dataclass(frozen=True)
class Tuning:
    """The outcome of checking and timing one variant of a kernel."""

    op: str
    variant: str
    failure: str | None = None
    timings: dict[Size, Timing] = field(default_factory=dict)

    def favours(self, size: Size) -> bool:
        """Say whether the kernel should run. One that is not timed only has to be right."""
        if self.failure or not self.timings:
            return not self.failure
        return size in self.timings and self.timings[size].pays


@dataclass
class Autotuner:
    """A back end's tunings. A variant is tuned when it is first met, while its model loads."""

    done: dict[Variant, Tuning] = field(default_factory=dict)
    is_open: bool = True
    is_pinned: bool = False  # a kernel that is right runs at every size, since rounding differs
    last_calls: list[Callable[[], object]] = field(default_factory=list)  # that loading never makes

    def close(self) -> None:
        """End the tuning, so that no request waits for it. A new variant gets the reference."""
        for call in self.last_calls:
            call()
        self.is_open = False


def tune(
    op: str, variant: Variant, kernel: Op, reference: Op, timed: Mapping[str, Timing] | None = None
) -> Tuning:
    """Check a kernel, which also compiles it, and time it at the sizes not `timed` before."""
    timings = {}
    try:
        for args in variant.corners():
            _check(kernel, reference, args)
        for size in variant.sizes():
            _check(kernel, reference, args := variant.sample(size))
            timings[size] = (timed or {}).get(str(size)) or race(kernel, reference, args)
    except checks.FAILURES as error:
        return Tuning(op, str(variant), _cause(error))
    return Tuning(op, str(variant), None, timings)


def race(kernel: Op, reference: Op, args: Args) -> Timing:
    """Take the best of a few runs each, in turns, so that a GPU warming up favours neither."""
    runs = [(_time(kernel, args), _time(reference, args)) for _ in range(RUNS)]
    return Timing(*map(min, zip(*runs, strict=True)))


def _time(op: Op, args: Args) -> float:
    """Return the ms per call. A call takes the last one's result if it can, as layers do."""
    first, *rest = args
    form, results = (first.shape, first.dtype), []
    start = time.perf_counter()
    for _ in range(CALLS):
        results.append(outputs := _as_tuple(op(first, *rest)))
        first = next((array for array in outputs if (array.shape, array.dtype) == form), first)
    mx.eval(results)
    return (time.perf_counter() - start) * 1e3 / CALLS


def _check(kernel: Op, reference: Op, args: Args) -> None:
    actual, expected = _as_tuple(kernel(*args)), _as_tuple(reference(*args))
    for one, other in zip(actual, expected, strict=True):
        checks.compare(one, other, max(checks.TOLERANCES.get(other.dtype, 0), LEAST_TOLERANCE))


def _as_tuple(result: Any) -> tuple[mx.array, ...]:
    return (result,) if isinstance(result, mx.array) else tuple(result)


def _cause(error: Exception) -> str:
    """Return the first error in a compiler's output."""
    lines = [line for line in str(error).splitlines() if "error:" in line]
    return one_line(Exception(lines[0]) if lines else error)
