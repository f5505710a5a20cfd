"""Compares the rows of a tree with one-row passes along the same paths."""

import math
from collections.abc import Sequence

import mlx.core as mx

from ..tree import Tree
from .interface import Model, Segment

MISMATCH = "a tree's logits are"  # how the reason begins if a model fails

PROMPT = (11, 12, 13, 14, 15)
# The path leaves the first rows and passes siblings, which exposes wrong positions and masks.
TREE = Tree((21, 22, 23, 24, 25, 26), (-1, 0, 0, 1, 2, 4))
PATH = (0, 2, 4, 5)
AFTER = 31  # read after the commit, which exposes wrong compaction and folding
LEEWAY = 3
ATTEMPTS = 4
STRIDE = 1000  # between their tokens. The first ids of a vocabulary are often untrained


def require_agreement(speculating: Model, plain: Model, tolerance: float) -> None:
    """Some models magnify the rounding in which our ops differ from mlx-lm's.

    Such a one may be `LEEWAY` times as far off, if its trees agree with its own one-row passes.
    """
    if (distance := tree_error(speculating, plain, tolerance)) < tolerance:
        return
    is_near = distance < LEEWAY * tolerance
    if not (is_near and tree_error(speculating, speculating, tolerance) < tolerance):
        raise NotImplementedError(f"{MISMATCH} {distance:.0%} off plain decoding's")


def tree_error(speculating: Model, plain: Model, enough: float = math.inf) -> float:
    """The worst row's distance between the two models' logits, as a share of their spread.

    Rounding can tip a row to another expert, which moves it far. A fault shows on any tokens, so
    the least distance over a few sets of them counts. One below `enough` ends the search.
    """
    least, shift = math.inf, 0
    for _ in range(ATTEMPTS):
        ours = _decode(speculating, [(TREE, PATH)], shift)
        theirs = _decode(plain, [(Tree.chain([TREE.tokens[row]]), (0,)) for row in PATH], shift)
        distance = mx.sqrt(mx.square(ours - theirs).mean(axis=-1) / theirs.var(axis=-1))
        if (least := min(least, float(distance.max()))) < enough:
            break
        shift += min(STRIDE, (ours.shape[-1] - AFTER) // ATTEMPTS)
    return least


def has_same_bits(model: Model) -> bool:
    """Say whether rows get the same logits alone, in a tree, and beside another sequence's tree."""
    alone = _decode(model, [(Tree.chain([TREE.tokens[row]]), (0,)) for row in PATH], 0)
    crowds = (_decode(model, [(TREE, PATH)], 0, beside) for beside in (0, 7, 26))
    return all(mx.array_equal(alone, logits) for logits in crowds)


def tolerance(dtype: mx.Dtype, bits: int | None) -> float:
    """Of `tree_error`. Rounding alone gives a few hundredths in 16 bits, or quantised."""
    return 2e-3 if dtype == mx.float32 and not bits else 0.1


def _decode(
    model: Model, rounds: Sequence[tuple[Tree, Sequence[int]]], shift: int, beside: int = 0
) -> mx.array:
    """Return the logits along the paths. Each round has so many rows `beside` it."""

    def shifted(tree: Tree) -> Tree:
        return Tree(tuple(token + shift for token in tree.tokens), tree.parents)

    cache, rows = model.new_cache(), []
    model.forward([Segment(cache, shifted(Tree.chain(PROMPT)), outputs=0, is_prefill=True)])
    cache.commit(range(len(PROMPT)))
    for tree, path in [*rounds, (Tree.chain([AFTER]), (0,))]:
        others = [Segment(model.new_cache(), Tree.branching(beside), beside)] if beside else []
        *_, logits = model.forward([*others, Segment(cache, shifted(tree), len(tree))])
        rows.append(logits[mx.array(list(path))].astype(mx.float32))
        mx.eval(rows)
        cache.commit(path)
    return mx.concatenate(rows)
