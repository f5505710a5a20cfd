"""A tree's shape as device arrays, made once per pass and shared by all layers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ...tree import Tree

Table = NDArray[Any]


class Layout:
    """A tree of which a pass computes the rows from `start` on. The others are computed already.

    With `two_way`, a chain's rows see the later ones too, as in a drafter's block.
    """

    def __init__(self, tree: Tree, start: int = 0, two_way: bool = False) -> None:
        self.two_way = two_way
        self.is_causal = tree.is_chain and not two_way
        self.tree = tree
        self.start = start
        self.nodes = len(tree)
        self.rows = len(tree) - start
        self._masks: dict[tuple[int, int | None], mx.array] = {}
        self._windows: dict[int, mx.array] = {}

    @cached_property
    def parents(self) -> mx.array:
        return mx.array(self.tree.parents, mx.int32)

    @property
    def levels(self) -> int:
        """How many positions the tree spans, at most."""
        return max(self.tree.depths) + 1

    @cached_property
    def paths(self) -> mx.array:
        """[rows, 1 + levels]: each row's depth, and then the node that it sees at each, or -1."""
        depths, seen = self._sight(self.tree)
        return mx.array(_padded(_paths(depths, seen, self.levels).ravel()))

    def windows(self, kernel_size: int) -> mx.array:
        """Return [nodes, kernel_size]: the places of each node's last ancestors and its own."""
        if kernel_size not in self._windows:
            windows = {-1: [0, *range(kernel_size - 1)]}
            for node, parent in enumerate(self.tree.parents):
                windows[node] = [*windows[parent][1:], kernel_size - 1 + node]
            self._windows[kernel_size] = mx.array([windows[node] for node in range(self.nodes)])
        return self._windows[kernel_size]

    def mask(self, past: int, window: int | None) -> mx.array | str | None:
        """Say which of `past` history slots and the tree's slots each row sees, as MLX takes it."""
        if window is not None and window >= past + self.nodes:
            window = None
        if window is None and self.tree.is_chain:
            return "causal" if self.rows > 1 and self.is_causal else None
        if (past, window) not in self._masks:
            self._masks[past, window] = self.within(past, window)
        return self._masks[past, window]

    def within(self, past: int, window: int | mx.array | None) -> mx.array:
        """Return the mask as an array [rows, slots]. The window may differ by row, as [rows, 1]."""
        depths, seen = self._arrays
        mask = mx.concatenate([mx.ones((self.rows, past), mx.bool_), seen], axis=1)
        if window is None:
            return mask
        positions = mx.concatenate([mx.arange(-past, 0), depths])
        return mask & (positions[-self.rows :, None] - positions < window)

    @cached_property
    def _arrays(self) -> Sequence[mx.array]:
        return [mx.array(table) for table in self._sight(self.tree)]

    def _sight(self, tree: Tree) -> tuple[Table, Table]:
        """Return each node's depth, and [rows, nodes]: whether a row sees a node."""
        return np.array(tree.depths, np.int32), tree.ancestors[self.start :] | self.two_way


class Graft(Layout):
    """A chain of `rows` below one of a tree's nodes, which the device has yet to choose.

    It is node `first + choice`. Only the chain's rows ask.
    """

    def __init__(self, tree: Tree, first: int, choice: mx.array, rows: int, two_way: bool) -> None:
        below = range(len(tree) - 1, len(tree) + rows - 1)
        super().__init__(
            Tree((0,) * below.stop + (0,), (*tree.parents, *below)), len(tree), two_way
        )
        self.is_causal = False
        self._choice, self._levels = choice, max(tree.depths) + 1 + rows
        depths, forks = np.array(tree.depths, np.int32), len(tree) - first
        own = depths[first:, None] + np.arange(1, rows + 1, dtype=np.int32)
        self.depths = np.concatenate([np.tile(depths, (forks, 1)), own], axis=1)  # by choice
        above = np.repeat(tree.ancestors[first:, None], rows, axis=1)
        chain = np.tile(np.tri(rows, dtype=bool) | two_way, (forks, 1, 1))
        self._seen = np.concatenate([above, chain], axis=2)

    @property
    def levels(self) -> int:
        return self._levels

    @cached_property
    def paths(self) -> mx.array:
        return mx.array(_paths(self.depths, self._seen, self.levels))[self._choice]

    def mask(self, past: int, window: int | None) -> mx.array:
        if (past, window) not in self._masks:
            self._masks[past, window] = self.within(past, window)
        return self._masks[past, window]

    @cached_property
    def _arrays(self) -> Sequence[mx.array]:
        return [mx.array(table)[self._choice] for table in (self.depths, self._seen)]


def _paths(depths: Table, seen: Table, levels: int) -> Table:
    """Make `Layout.paths` from what `_sight` gives. Both may have a leading axis."""
    table = np.full((*seen.shape[:-1], 1 + levels), -1, np.int32)
    table[..., 0] = depths[..., -seen.shape[-2] :]
    *leading, rows, nodes = np.nonzero(seen)
    table[(*leading, rows, 1 + depths[(*leading, nodes)])] = nodes
    return table


def _padded(table: Table) -> Table:
    """MLX compiles a kernel anew for an array of under 8 elements."""
    return np.resize(table, max(8, table.size))
