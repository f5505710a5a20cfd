"""Launches the products with a matrix that stays in GGUF's blocks."""

import gguf
import mlx.core as mx

from .launch import LANES, ceil_div, launch, padded

GROUPS = 4  # SIMD-groups that share the inputs of one tile
# Beyond these, it is quicker to expand the matrix for MLX's own matmul. Only prefill gets there.
MOST_ROWS, MOST_PAIRS = 64, 1024


class BlockMatrix:
    """Has the arguments of the engine's `block_matrix`, and the methods of its `Matrix`."""

    def __init__(self, blocks: mx.array, kind: int, inputs: int, dtype: mx.Dtype) -> None:
        mx.eval(blocks)
        self._blocks, self.nbytes, self._dtype = blocks, blocks.nbytes, dtype
        self._inputs, self._outputs = inputs, blocks.shape[-2]
        weights, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(kind)]
        self._form: dict[str, int | mx.Dtype] = {"T": dtype, "TYPE": kind, "INPUTS": inputs}
        self._form |= {"PARTS": weights // 16, "BYTES": nbytes}

    def apply(self, x: mx.array, bias: mx.array | None = None) -> mx.array:
        if 0 < (rows := x.size // self._inputs) <= MOST_ROWS:
            y = self._multiply(x, rows).reshape(*x.shape[:-1], -1)
        else:
            y = x @ self._expanded().T
        return y if bias is None else y + bias

    def rows(self, ids: mx.array) -> mx.array:
        (weights,) = launch(
            "expand_blocks",
            self._form,
            {"blocks": self._blocks, "ids": padded(ids.astype(mx.int32))},
            {"weights": ((*ids.shape, self._inputs), self._dtype)},
            grid=(self._inputs // 16, ids.size, 1),
            threadgroup=(LANES, 1, 1),
            headers=("blocks.h",),
        )
        return weights

    def gather(self, x: mx.array, experts: mx.array, bias: mx.array | None = None) -> mx.array:
        if experts.size <= MOST_PAIRS:
            y = self._multiply(x, experts.size, experts).reshape(*experts.shape, 1, -1)
        else:  # mlx-lm has sorted the rows by expert, if it has flattened them
            weights, is_sorted = self._expanded().swapaxes(1, 2), experts.ndim == 1
            y = mx.gather_mm(x, weights, rhs_indices=experts, sorted_indices=is_sorted)
        return y if bias is None else y + bias[experts][..., None, :]

    def _expanded(self) -> mx.array:
        *sizes, row_bytes = self._blocks.shape
        return self.rows(mx.arange(self._blocks.size // row_bytes).reshape(sizes))

    def _multiply(self, x: mx.array, rows: int, experts: mx.array | None = None) -> mx.array:
        chosen = self._blocks if experts is None else padded(experts)  # which is then unread
        counts = {"rows": rows, "fan": rows * self._inputs // x.size}
        is_routed = experts is not None
        (y,) = launch(
            "multiply_blocks",
            self._form | {"OUTPUTS": self._outputs, "GROUPS": GROUPS, "ROUTED": int(is_routed)},
            {"blocks": self._blocks, "x": x.astype(self._dtype), "experts": chosen, **counts},
            {"y": ((rows, self._outputs), self._dtype)},
            grid=(
                LANES * GROUPS,
                ceil_div(self._outputs, 8),
                ceil_div(rows, 1 if is_routed else 8),
            ),
            threadgroup=(LANES * GROUPS, 1, 1),
            headers=("blocks.h",),
        )
        return y
