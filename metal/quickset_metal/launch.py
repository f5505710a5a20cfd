"""Runs a .metal file through `mx.fast.metal_kernel`, which writes its signature."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx

Names = tuple[str, ...]

SOURCES = Path(__file__).parent / "msl"
LANES = 32  # threads in a SIMD-group

# MLX passes a shorter array in another address space, and compiles the kernel anew for that.
MIN_SIZE = 8


def launch(
    name: str,
    template: Mapping[str, int | mx.Dtype],
    inputs: Mapping[str, mx.array | int | float],
    outputs: Mapping[str, tuple[Sequence[int], mx.Dtype]],
    grid: tuple[int, int, int],
    threadgroup: tuple[int, int, int],
    headers: Names = (),
) -> list[mx.array]:
    """Each mix of template values and types compiles once, so lengths go in `inputs`."""
    results: list[mx.array] = _kernel(name, tuple(inputs), tuple(outputs), headers)(
        inputs=list(inputs.values()),
        template=list(template.items()),
        output_shapes=[shape for shape, _ in outputs.values()],
        output_dtypes=[dtype for _, dtype in outputs.values()],
        grid=grid,
        threadgroup=threadgroup,
    )
    return results


@cache
def _kernel(name: str, inputs: Names, outputs: Names, headers: Names) -> Any:
    source = (SOURCES / f"{name}.metal").read_text()
    header = "".join((SOURCES / file).read_text() for file in ("common.h", *headers))
    return mx.fast.metal_kernel(f"quickset_{name}", list(inputs), list(outputs), source, header)


def padded(array: mx.array) -> mx.array:
    """The same elements, in an array that does not count as short."""
    return array if array.size >= MIN_SIZE else mx.pad(array.flatten(), (0, MIN_SIZE))


def simd_groups(count: int, most: int) -> tuple[int, int, int]:
    """A threadgroup of up to `most` SIMD-groups, such that `count` of them leave none partial."""
    return LANES, next(size for size in range(most, 0, -1) if count % size == 0), 1


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
