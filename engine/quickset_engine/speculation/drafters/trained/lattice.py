"""All that a block drafter expects of one round, in tables small enough to leave the device."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ...builder import Guess, Offer

WIDTH = 8  # guesses below one node, at most
LEAST = 0.01  # a less probable guess is not worth its calibration, unless it is the best
NO_ROW = -1


class Lattice(NamedTuple):
    """Tables [depths, rows, candidates]. A row holds the candidates that follow one parent.

    The anchor's are in row 0 of the first depth.
    """

    tokens: mx.array
    probs: mx.array
    next_rows: mx.array  # each candidate's own row at the next depth, or NO_ROW

    @classmethod
    def of_pairs(cls, tokens: mx.array, scores: mx.array) -> "Lattice":
        """From candidates [depths, K], and a score for each after each of the depth before."""
        tables = tokens[:, None], mx.softmax(scores, axis=-1), mx.arange(tokens.shape[1])
        return cls(*mx.broadcast_arrays(*tables))

    def offer(self) -> Offer:
        """The guesses below the anchor. Only the rows that the builder reaches are ever read."""
        tokens, probs, next_rows = (np.asarray(table) for table in self)

        def guesses(depth: int, row: int) -> Iterator[Guess]:
            qs = probs[depth, row].tolist()
            for column in hopeful(qs):
                below = next_rows.item(depth, row, column) if depth + 1 < len(probs) else NO_ROW
                more = None if below == NO_ROW else partial(guesses, depth + 1, below)
                yield Guess(tokens.item(depth, row, column), qs[column], more)

        return partial(guesses, 0, 0)


def hopeful(qs: Sequence[float]) -> list[int]:
    """Which of one node's candidates to offer, the best first."""
    best, *others = sorted(range(len(qs)), key=qs.__getitem__, reverse=True)[:WIDTH]
    return [best, *(column for column in others if qs[column] >= LEAST)]
