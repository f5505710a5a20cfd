"""An accepted path as device arrays, made once per commit and shared by all layers."""

from collections.abc import Sequence
from functools import cached_property

import mlx.core as mx


class Accepted:
    def __init__(self, rows: Sequence[int]) -> None:
        self._rows = list(rows)
        self.length = len(rows)

    @cached_property
    def rows(self) -> mx.array:
        return mx.array(self._rows, mx.int32)

    @cached_property
    def misplaced(self) -> mx.array | None:
        """The path's tail, from where it leaves the tree's first rows."""
        tail = [row for slot, row in enumerate(self._rows) if row != slot]
        return mx.array(tail) if tail else None
