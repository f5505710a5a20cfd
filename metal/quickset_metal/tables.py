"""A tree's shape as the kernels read it. All layers of a pass share each table."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

import mlx.core as mx
import numpy as np

from .launch import MIN_SIZE

SLOTS = 6  # states that the recurrence can set aside
MAX_NODES = 2 ** (SLOTS + 2) - 2  # the smallest tree that needs another slot has one node more
KEPT = 64  # tables of each kind: one for every sequence of the largest batch


class Tree(Protocol):
    @property
    def parents(self) -> tuple[int, ...]: ...


class Layout(Protocol):
    @property
    def tree(self) -> Tree: ...
    @property
    def levels(self) -> int: ...
    @property
    def nodes(self) -> int: ...
    @property
    def paths(self) -> mx.array: ...


@lru_cache(KEPT)
def parent_table(parents: tuple[int, ...]) -> mx.array:
    return _table(parents)


@lru_cache(KEPT)
def visit_table(parents: tuple[int, ...]) -> mx.array:
    """[nodes, 3] in depth-first order: a node, the slot that holds its parent's state, and the
    slot for its own. -1 stands for the state in hand, and for a state that need not be kept.

    A fork holds a slot until its last child begins. The largest child goes last, so each further
    slot in use at least halves the subtree that is being visited.
    """
    sizes = [1] * len(parents)
    children: list[list[int]] = [[] for _ in parents]
    for node in range(len(parents) - 1, 0, -1):
        sizes[parents[node]] += sizes[node]
        children[parents[node]].append(node)
    visits, stack = [], [(0, -1, 0)]
    while stack:
        node, source, free = stack.pop()
        largest_first = sorted(children[node], key=sizes.__getitem__, reverse=True)
        visits.append((node, source, free if largest_first[1:] else -1))
        for child in largest_first:
            slot = -1 if child == largest_first[-1] else free
            stack.append((child, slot, free + (child != largest_first[0])))
    return _table(visits)


def _table(values: Sequence[object]) -> mx.array:
    """Padded on the host, where that costs no launch."""
    flat = np.asarray(values, np.int32).ravel()
    return mx.array(np.resize(flat, MIN_SIZE) if flat.size < MIN_SIZE else flat)
