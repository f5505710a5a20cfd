"""The acceptance rule on the device, so that a drafter can start before the host knows the path."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..tree import Tree


class Verdict(NamedTuple):
    """Where `Tree.accept` will end. Both arrays are lazy scalars."""

    tree: Tree
    leaf: mx.array  # the last row of the accepted path
    anchor: mx.array  # the target's choice there

    @classmethod
    def of(cls, tree: Tree, choices: mx.array) -> "Verdict":
        """`choices` is [rows, 1]. The leaf is the last row whose ancestors all were chosen."""
        asks = np.full((len(tree), len(tree)), -1, np.int32)  # of each ancestor: the choice needed
        for row in range(1, len(tree)):
            asks[row] = asks[tree.parents[row]]
            asks[row, tree.parents[row]] = tree.tokens[row]
        choices = choices.squeeze(1)
        is_met = _is_met(mx.array(asks), choices).all(axis=1)
        leaf = mx.argmax(is_met * mx.array([*range(1, len(tree) + 1)]))
        return cls(tree, leaf, choices[leaf])


@mx.compile
def _is_met(asks: mx.array, choices: mx.array) -> mx.array:
    return (asks < 0) | (asks == choices)
