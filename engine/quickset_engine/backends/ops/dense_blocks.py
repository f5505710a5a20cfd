"""The reference for whole layers of Llama's shape, which a back end may run as one op."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ...tree import Tree
from . import packed, reference
from .attention import AttentionMetadata, attention
from .layout import Layout

RopeSettings = tuple[int, bool, float | None, float, mx.array | None]  # as in `reference.rope`
Rows = tuple[mx.array, int]  # a tree's parents, and how many of its last rows the pass computes
History = tuple[mx.array, mx.array, int, int | None]  # keys, values, past and window


class DenseLayer(NamedTuple):
    # q, k, v, attention's output, gate, up and down, each with its bias.
    layers: Sequence[tuple[reference.Matrix, mx.array | None]]
    norms: Sequence[mx.array]  # before attention and before the MLP; then any for q's and k's heads
    eps: float
    head_dim: int
    scale: float
    rope: RopeSettings | None
    gain: float = 1.0  # of the dims that turn, as in YaRN


class DenseBlocks:
    def __init__(self, blocks: Sequence[DenseLayer]) -> None:
        self._blocks = blocks

    def __call__(
        self,
        x: mx.array,
        positions: mx.array,
        trees: Sequence[Rows],
        histories: Sequence[History],
        factors: mx.array | None = None,
    ) -> list[mx.array]:
        """Return the output for x [1, rows, width], and then each history's keys and values.

        The first block has a history for each tree, then the second, and so on. `factors` has
        one for each row's queries, as [rows, 1].
        """
        layouts, written = [_layout(*tree) for tree in trees], list[mx.array]()
        for index, block in enumerate(self._blocks):
            heads, attended, first = _project(block, x, positions), [], 0
            heads[0] = heads[0] if factors is None else heads[0] * factors
            for layout, history in zip(layouts, histories[index * len(trees) :], strict=False):
                keys, values, past, window = history
                q, *new = (array[:, :, first : first + layout.rows] for array in heads)
                keys, values = map(partial(_stored, slot=past + layout.start), (keys, values), new)
                meta = AttentionMetadata(layout, past, block.scale, window)
                attended.append(attention(q, keys, values, meta))
                written += keys, values
                first += layout.rows
            x = _feed_forward(block, x, mx.concatenate(attended, axis=2))
        return [x, *written]


def _layout(parents: mx.array, rows: int) -> Layout:
    tree = Tree((0,) * parents.size, tuple(np.asarray(parents).tolist()))
    return Layout(tree, len(tree) - rows)


def _project(block: DenseLayer, x: mx.array, positions: mx.array) -> list[mx.array]:
    normed = reference.rms_norm(x, block.norms[0], block.eps)
    projected = (matrix.apply(normed, bias) for matrix, bias in block.layers[:3])
    heads = [mx.unflatten(y, -1, (-1, block.head_dim)).swapaxes(1, 2) for y in projected]
    for index, norm in enumerate(block.norms[2:]):
        heads[index] = reference.rms_norm(heads[index], norm, block.eps)
    if block.rope:
        gained = (array.at[..., : block.rope[0]].multiply(block.gain) for array in heads[:2])
        heads[:2] = (reference.rope(array, positions, *block.rope) for array in gained)
    return heads


def _stored(buffer: mx.array, rows: mx.array, slot: int) -> mx.array:
    rows = packed.pack_slots(rows) if packed.is_packed(buffer) else rows
    return mx.slice_update(buffer, rows, mx.array([slot]), [2])


def _feed_forward(block: DenseLayer, x: mx.array, attended: mx.array) -> mx.array:
    mix, gate, up, down = (partial(matrix.apply, bias=bias) for matrix, bias in block.layers[3:])
    x = x + mix(attended.swapaxes(1, 2).flatten(2))
    normed = reference.rms_norm(x, block.norms[1], block.eps)
    return x + down(reference.swiglu(gate(normed), up(normed)))
