"""What every kernel passes before it is used: small, ragged cases against its reference."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gguf
import mlx.core as mx
import numpy as np

from ..tree import Tree
from .ops import blocks, packed
from .ops.attention import AttentionMetadata
from .ops.layout import Layout

Op = Callable[..., Any]
Case = Callable[[Op], Any]  # calls the op and returns an array, or several

# As a share of the largest expected value. The reference rounds between its steps; kernels do not.
TOLERANCES = {mx.float32: 1e-4, mx.float16: 1e-2, mx.bfloat16: 5e-2}
TREE = Tree(tuple(range(7)), (-1, 0, 0, 1, 2, 4, 1))
QUANTISATIONS = [
    *(
        (group, bits, "affine")
        for group, bits in [(64, 2), (32, 3), (64, 4), (128, 4), (64, 5), (32, 6), (32, 8)]
    ),
    (32, 4, "mxfp4"),
    (16, 4, "nvfp4"),
    (32, 8, "mxfp8"),
]


class KernelMismatch(Exception):
    """A kernel's result is not its reference's."""


FAILURES = KernelMismatch, RuntimeError, ValueError  # MLX and its compilers raise the last two


def check(name: str, kernel: Op, reference: Op) -> None:
    for dtype, tolerance in TOLERANCES.items():
        for case in _cases(name, dtype):
            compare(case(kernel), case(reference), tolerance)


def compare(actual: Any, expected: Any, tolerance: float) -> None:
    if not isinstance(expected, mx.array):
        for one, other in zip(actual, expected, strict=True):
            compare(one, other, tolerance)
        return
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise KernelMismatch(f"it returned {actual.dtype} of shape {actual.shape}")
    got, wanted = (np.array(a.astype(mx.float32)) for a in (actual, expected))
    exact = not mx.issubdtype(expected.dtype, mx.floating)
    margin = 0 if exact else tolerance * np.abs(wanted[np.isfinite(wanted)]).max()
    if not np.allclose(got, wanted, rtol=0, atol=margin):
        raise KernelMismatch(f"its {expected.dtype} result differs from the reference's")


def _quantised_case(weight: tuple[Any, ...], x: mx.array, op: Op) -> list[mx.array]:
    matrix = op(*weight)
    return [matrix.apply(x).astype(x.dtype), matrix.rows(mx.array([36, 1]))]


def block_cases(kind: int, dtype: mx.Dtype) -> Iterator[Case]:
    """Yield products with random blocks of one type, whose scales alone are made moderate."""
    rng, (size, nbytes) = (
        np.random.default_rng(0),
        gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(kind)],
    )
    inputs = 512 if size > 32 else 96
    data = rng.integers(256, size=(2, 19, inputs // size, nbytes), dtype=np.uint8)
    if nbytes % 2:
        data[..., 0] = 120 + data[..., 0] % 4
    else:
        data[..., [1, 3, -3, -1]] = data[..., [1, 3, -3, -1]] & 0x83 | 0x08
    experts, whole = mx.array(data.reshape(2, 19, -1)), rng.integers(-99, 99, (9, inputs))
    x = mx.array(np.where(np.arange(inputs) % 16, whole, 127) / 64).astype(dtype)
    yield lambda op: op(experts[0], kind, inputs, dtype).apply(x)
    yield lambda op: op(experts[0], kind, inputs, dtype).rows(mx.array([18, 1]))
    chosen = mx.array([[1, 0], [0, 0]])
    yield lambda op: op(experts, kind, inputs, dtype).gather(x[:2, None, None], chosen)


def _cases(name: str, dtype: mx.Dtype) -> Iterator[Case]:
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> mx.array:
        return mx.array(rng.standard_normal(shape, np.float32)).astype(dtype)

    def call(*args: object) -> Case:
        return lambda op: op(*args)

    match name:
        case "matrix":
            weight, bias, x = normal(75, 301), normal(75), normal(1, 14, 301)
            yield lambda op: op(weight).apply(x, bias)
            yield lambda op: op(weight).apply(x[:, :1])
            yield lambda op: op(weight).rows(mx.array([[74, 0, 33]]))
            experts, chosen = normal(3, 20, 64), mx.array([[2, 0], [2, 1], [0, 2]])
            rows, biases = normal(3, 1, 1, 64), normal(3, 20)
            yield lambda op: op(experts).gather(rows, chosen, biases)
            # Whole numbers that reach 127 in each group lose nothing when a kernel rounds.
            whole = mx.clip(30 * normal(5, 128), -99, 99).round()
            whole = mx.where(mx.arange(128) % 16, whole, 127)
            for group, bits, mode in QUANTISATIONS:
                words, *scales = mx.quantize(normal(37, 128), group, bits, mode)
                yield partial(_quantised_case, (words, tuple(scales), bits, mode), whole)
        case "block_matrix":
            for kind in blocks.BLOCKS if dtype == mx.float32 else ["Q4_K"]:
                yield from block_cases(blocks.number_of(kind), dtype)
        case "move_slots":
            buffer = normal(1, 2, 12, 5)
            yield lambda op: op(copy.copy(buffer), 3, TREE.path(5))
        case "attention":
            cache = normal(1, 2, 80, 24), normal(1, 2, 80, 24)
            tree, part = Layout(TREE), Layout(TREE, 3)
            for meta in (
                AttentionMetadata(tree, 70, 0.2),
                AttentionMetadata(part, 9, 0.2, 3, normal(4)),
                AttentionMetadata(part, 9, 0.2, 5, softcap=0.7, reach=mx.array([5, 1, 2, 4])),
            ):
                yield call(normal(1, 4, meta.layout.rows, 24), *cache, meta)
            slots = [packed.pack_slots(normal(1, 2, 80, dim)) for dim in (96, 24)]
            meta = AttentionMetadata(tree, 70, 0.1, 40, normal(4))
            yield call(normal(1, 4, 7, 96), *slots, meta)
        case "pack_slots":
            yield call(normal(1, 2, 5, 96))
        case "rope":
            positions = mx.array([5, 6, 6, 90])
            yield call(normal(1, 3, 4, 24), positions, 24, False, 1e4, 1.0, None)
            yield call(normal(1, 3, 4, 24), positions, 8, True, None, 0.5, mx.arange(1.0, 5.0))
        case "rms_norm":
            yield call(normal(3, 75), normal(75), 1e-5)
            yield call(normal(3, 75), None, 1e-5)
        case "swiglu":
            yield call(normal(3, 75), normal(3, 75))
        case "add_norm":
            yield call(normal(3, 75) + 2, normal(3, 75), normal(75), normal(75), 1e-12)
        case "gelu":
            yield call(3 * normal(3, 75))
            yield call(3 * normal(3, 75), True)
        case "attend_texts":
            yield call(normal(60, 40), normal(60, 40), normal(60, 40), [50, 1, 9], 2)
        case "convolve":
            for shift in normal(75), None:
                yield call(normal(7, 75), normal(3, 75), normal(75, 4), shift, Layout(TREE))
        case "recur" | "fold":
            state, v, u = (normal(*s).astype(mx.float32) for s in [(4, 5, 24), *[(7, 4, 5)] * 2])
            g, beta = (mx.sigmoid(normal(7, 4).astype(mx.float32) + 2) for _ in range(2))
            q, k = normal(7, 2, 24) / 4, normal(7, 2, 24) / 4
            pending = g, u, k, mx.array(TREE.path(5))
            if name == "fold":
                yield call(state, pending)
            else:
                yield call(state, pending, q, k, v, g, beta, Layout(TREE))
                yield call(state, None, q, k, v, g, None, Layout(TREE))
        case "perturb":
            keys = mx.array(rng.integers(2**32, size=(3, 2), dtype=np.uint32))
            for filters in (0, 1.0, 0.0), (20, 0.9, 0.0), (0, 0.7, 0.05):
                yield call(normal(3, 203), keys, 0.8, *filters)
        case "top":
            yield call(mx.array(rng.permutation(202).reshape(2, 101) / 8).astype(dtype), 4)
        case _:
            raise KernelMismatch("it has no check")
