"""Checks a kernel against its reference on a model's own shapes, and times the two."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx

from ..errors import one_line
from . import checks
from .checks import Op
from .variants import Args, Size, Variant

# Of the largest value. Newer GPUs run MLX's own float32 matmul at a lower precision.
LEAST_TOLERANCE = 5e-3
CALLS, RUNS = 4, 3


class Timing(NamedTuple):
    kernel_ms: float
    reference_ms: float

    @property
    def pays(self) -> bool:
        return self.kernel_ms < self.reference_ms


@dataclass(frozen=True)
class Trial:
    op: str
    variant: str
    failure: str | None = None
    timings: dict[Size, Timing] = field(default_factory=dict)

    def favours(self, size: Size) -> bool:
        """A kernel that is not raced only has to be right."""
        if self.failure or not self.timings:
            return not self.failure
        return size in self.timings and self.timings[size].pays


@dataclass
class Trials:
    """Each variant is tried when it is first met, which is while its model loads."""

    done: dict[Variant, Trial] = field(default_factory=dict)
    is_open: bool = True
    last_calls: list[Callable[[], object]] = field(default_factory=list)  # that loading never makes

    def close(self) -> None:
        """No request waits for a trial: from now on, a new variant gets the reference."""
        for call in self.last_calls:
            call()
        self.is_open = False


def run_trial(
    op: str, variant: Variant, kernel: Op, reference: Op, raced: Mapping[str, Timing] | None = None
) -> Trial:
    """A kernel compiles when it is first evaluated, so a refusal by Metal is caught here too.

    The sizes that were `raced` before are checked again, but not timed.
    """
    timings = {}
    try:
        for args in variant.corners():
            _check(kernel, reference, args)
        for size in variant.sizes():
            _check(kernel, reference, args := variant.sample(size))
            timings[size] = (raced or {}).get(str(size)) or race(kernel, reference, args)
    except Exception as error:
        return Trial(op, str(variant), _cause(error))
    return Trial(op, str(variant), None, timings)


def race(kernel: Op, reference: Op, args: Args) -> Timing:
    """The best of a few runs each, in turns, so that a GPU that is speeding up favours neither."""
    runs = [(_time(kernel, args), _time(reference, args)) for _ in range(RUNS)]
    return Timing(*map(min, zip(*runs, strict=True)))


def _time(op: Op, args: Args) -> float:
    """Ms per call. Where it can, a call takes the one before's result, as layers do in a pass."""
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
    """Of a compiler's output, the first error."""
    lines = [line for line in str(error).splitlines() if "error:" in line]
    return one_line(Exception(lines[0]) if lines else error)
