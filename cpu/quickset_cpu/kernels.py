"""The compiled kernels, with the arguments of the engine's reference ops."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

import mlx.core as mx

from .build import load_extension

MAX_GROUP = 64


class Layout(Protocol):
    @property
    def parents(self) -> mx.array: ...


# The engine's `AttentionMetadata`: layout, past, scale, window, sinks, softcap, reach and dropped.
Metadata = tuple[Layout, int, float, int | None, mx.array | None, float, mx.array | None, int]


class PackedMatrix:
    """A weight matrix, reordered so that matmul reads it as one stream."""

    def __init__(self, native: ModuleType, packed: object) -> None:
        self.packed = packed
        self.form: list[int] = native.form(packed)
        self.memory: memoryview = native.memory(packed)
        self.nbytes: int = native.packed_bytes(self.packed)
        self.apply = partial(native.matmul, self.packed)
        self.rows = partial(native.unpack_rows, self.packed)
        self.gather = partial(native.matmul_experts, self.packed)


class CpuKernels:
    """Builds the kernels under `folder`, or loads them from there."""

    def __init__(self, folder: Path, arch: str = "-march=native") -> None:
        self._native = native = load_extension(folder, arch)
        self.name = f"cpu-{native.instruction_set()}"
        self.tapes: Any = native  # it has the functions of the engine's `Tapes`
        self.ops: dict[str, Callable[..., Any]] = {
            "matrix": self._matrix,
            "block_matrix": lambda *args: PackedMatrix(native, native.pack_blocks(*args)),
            "attention": self._attention,
            "pack_slots": native.pack_slots,
            "rope": native.rope,
            "rms_norm": native.rms_norm,
            "swiglu": native.swiglu,
            "move_slots": native.move_slots,
            "convolve": self._convolve,
            "recur": self._recur,
            "fold": lambda state, pending: native.recur(state, pending, ())[0],
            "perturb": native.perturb,
            "top": native.top,
            "add_norm": native.add_norm,
            "gelu": native.gelu,
            "attend_texts": native.attend_texts,
        }

    def blank_matrix(self, form: Sequence[int]) -> PackedMatrix:
        """Make a matrix with another's `form`. Its `memory` has yet to be filled."""
        return PackedMatrix(self._native, self._native.blank(form))

    def _matrix(
        self,
        weight: mx.array,
        scales: tuple[mx.array, ...] = (),
        bits: int = 0,
        mode: str = "affine",
    ) -> PackedMatrix:
        if bits and (group := weight.shape[-1] * 32 // bits // scales[0].shape[-1]) > MAX_GROUP:
            scales = tuple(mx.repeat(part, group // MAX_GROUP, axis=-1) for part in scales)
        return PackedMatrix(self._native, self._native.pack(weight, scales, bits, mode))

    def _attention(self, q: mx.array, keys: mx.array, values: mx.array, meta: Metadata) -> mx.array:
        layout, past, scale, window, *rest, _ = meta
        out: mx.array = self._native.attention(
            q, keys, values, layout.parents, past, scale, window or 0, *rest
        )
        return out

    def _convolve(
        self,
        x: mx.array,
        history: mx.array,
        weight: mx.array,
        bias: mx.array | None,
        layout: Layout,
    ) -> tuple[mx.array, mx.array]:
        y = self._native.convolve(x, history, weight, bias, layout.parents)
        return y, mx.concatenate([history, x])

    def _recur(
        self,
        state: mx.array,
        pending: tuple[mx.array, ...] | None,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        g: mx.array,
        beta: mx.array | None,
        layout: Layout,
    ) -> tuple[mx.array, mx.array, mx.array]:
        tree = [g, v, k, layout.parents, q, *(() if beta is None else (beta,))]
        y, u, state = self._native.recur(state, pending or (), tree)
        return y, state, u
