"""An accepted path as device arrays, made once per commit and shared by all layers."""

from collections.abc import Sequence
from functools import cached_property

import mlx.core as mx


class Accepted:
    def __init__(self, rows: Sequence[int]) -> None:
        self.numbers = list(rows)
        self.length = len(rows)
        self._tails: dict[int, mx.array] = {}

    @cached_property
    def rows(self) -> mx.array:
        return mx.array(self.numbers, mx.int32)

    def tail(self, size: int) -> mx.array:
        """The last `size` rows of: so many rows of history, and then the path through the tree."""
        if size not in self._tails:
            rows = [*range(size), *(size + row for row in self.numbers[-size:])]
            self._tails[size] = mx.array(rows[-size:], mx.int32)
        return self._tails[size]

    @cached_property
    def misplaced(self) -> mx.array | None:
        """The path's tail, from where it leaves the tree's first rows."""
        tail = [row for slot, row in enumerate(self.numbers) if row != slot]
        return mx.array(tail) if tail else None
