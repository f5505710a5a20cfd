"""What a round guessed and what came of it, for a request that asks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .speculation.builder import Node
from .tree import Tree


class Row(NamedTuple):
    token: int
    parent: int
    score: float  # the chance, as estimated beforehand, that the accepted path gets this far
    sources: tuple[str, ...]  # the drafters that guessed it


@dataclass(frozen=True)
class Trace:
    """The target chose the update's i-th token at row `path[i]`. Prefill leaves both empty."""

    rows: Sequence[Row] = ()
    path: Sequence[int] = ()

    @classmethod
    def of(cls, tree: Tree, best: Sequence[Node], path: Sequence[int]) -> "Trace":
        """A tree is its root, as many of the best nodes as it has room for, and then padding."""
        notes = [(1.0, ()), *((node.score, node.sources) for node in best)]
        notes += [(0.0, ())] * (len(tree) - len(notes))
        edges = zip(tree.tokens, tree.parents, strict=True)
        return cls([Row(*edge, *notes[row]) for row, edge in enumerate(edges)], tuple(path))
