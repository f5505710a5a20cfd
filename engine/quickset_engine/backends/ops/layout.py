"""A tree's shape as device arrays, made once per pass and shared by all layers."""

from functools import cached_property
from typing import Any

import mlx.core as mx

from ...tree import Tree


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
        ancestors: Any = self.tree.ancestors[self.start :] | self.two_way
        mask = mx.concatenate([mx.ones((self.rows, past), mx.bool_), mx.array(ancestors)], axis=1)
        if window is None:
            return mask
        positions = mx.concatenate([mx.arange(-past, 0), mx.array(self.tree.depths)])
        return mask & (positions[-self.rows :, None] - positions < window)
