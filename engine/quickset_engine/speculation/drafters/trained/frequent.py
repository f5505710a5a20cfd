"""The target's head for a drafter, cut to the frequent tokens while the text keeps to those."""

import copy
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ....models import seam
from ....models.tree_model import TreeModel
from ....seq import Seq

# A tokenizer numbers its tokens about by frequency, so the first ids cover English and code.
KEPT, LEAST_VOCAB = 98_304, 150_000
RECENT, MOST_MISSED = 256, 0.03  # tokens, and the share of them beyond the cut


class FrequentHead:
    def __init__(self, target: TreeModel, vocab: int) -> None:
        self._whole = self._cut = target.head
        if vocab >= LEAST_VOCAB and "weight" in (owner := target.head_owner):
            cut = copy.copy(owner)
            cut.__class__ = seam.stock_class(owner)
            cut.update({name: array[:KEPT] for name, array in owner.parameters().items()})
            mx.eval(cut.parameters())  # as views
            self._cut = cut if isinstance(cut, seam.LINEAR) else cut.as_linear

    def __call__(self, hidden: mx.array, seqs: Sequence[Seq]) -> mx.array:
        """Return logits for the first ids, or for all."""
        misses = (np.mean(np.array(seq.tokens[-RECENT:]) >= KEPT) for seq in seqs)
        return (self._cut if max(misses, default=1) <= MOST_MISSED else self._whole)(hidden)
