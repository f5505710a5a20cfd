"""The rows of one pass over one sequence."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

MAX_ROWS = 64  # of one verify pass

Path = tuple[int, ...]  # the tokens below the root, down to a row


@dataclass(frozen=True)
class Tree:
    """Row 0 is the root, with parent -1. Every other row comes after its parent.

    A row's position is the root's plus its depth, so siblings share a position. It sees the
    history, its ancestors and itself. A prefill chunk is a chain, and plain decoding a lone root.
    """

    tokens: tuple[int, ...]
    parents: tuple[int, ...]

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "Tree":
        return cls(tuple(tokens), tuple(range(-1, len(tokens) - 1)))

    @classmethod
    def branching(cls, rows: int) -> "Tree":
        """A full binary tree of arbitrary tokens, for timings."""
        return cls(tuple(range(rows)), tuple((row - 1) // 2 for row in range(rows)))

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def depths(self) -> list[int]:
        depths = [0]
        for parent in self.parents[1:]:
            depths.append(depths[parent] + 1)
        return depths

    @cached_property
    def paths(self) -> list[Path]:
        paths: list[Path] = [()]
        for token, parent in zip(self.tokens[1:], self.parents[1:], strict=True):
            paths.append((*paths[parent], token))
        return paths

    @property
    def is_chain(self) -> bool:
        return self.depths[-1] == len(self) - 1

    @cached_property
    def ancestors(self) -> NDArray[np.bool_]:
        """[row, other] is true where `other` lies on the path from the root to `row`."""
        mask = np.eye(len(self), dtype=np.bool_)
        for row in range(1, len(self)):
            mask[row] |= mask[self.parents[row]]
        return mask

    def path(self, row: int) -> list[int]:
        """The rows from the root down to `row`."""
        rows = []
        while row >= 0:
            rows.append(row)
            row = self.parents[row]
        return rows[::-1]

    def follow(self, tokens: Iterable[int]) -> list[int]:
        """The root, and the rows below it that spell `tokens` for as long as the tree has them."""
        path = [0]
        for token in tokens:
            if (child := self._children.get((path[-1], token))) is None:
                break
            path.append(child)
        return path

    def accept(self, choices: Sequence[int]) -> list[int]:
        """The accepted path, given the target's own choice of next token at every row.

        Step into the child that holds the choice, and stop where none does. The choices along the
        path are the tokens to emit, so the tree decides how far a round gets, never what it writes.
        """
        path = [0]
        while (child := self._children.get((path[-1], choices[path[-1]]))) is not None:
            path.append(child)
        return path

    @cached_property
    def _children(self) -> dict[tuple[int, int], int]:
        return {edge: row for row, edge in enumerate(zip(self.parents, self.tokens, strict=True))}
