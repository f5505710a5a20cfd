"""What a back end offers if it can record a graph once and replay it natively."""

from collections.abc import Callable, Sequence
from typing import NewType, Protocol

import mlx.core as mx

Tape = NewType("Tape", object)
Rows = tuple[mx.array, int]  # a tree's parents, and how many of its last rows the pass computes
History = tuple[mx.array, mx.array, int]  # keys, values, and how many of their slots are history


class Tapes(Protocol):
    """A row of a replay gets the same bits, whatever other rows there are."""

    def hole(self, index: int, inputs: Sequence[mx.array], like: mx.array, /) -> mx.array:
        """Stand in for a step that each replay fills in, or with index -1 for an input."""

    def attend(
        self,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        scale: float,
        window: int,
        sinks: mx.array | None,
        softcap: float,
    ) -> mx.array:
        """Stand in for storing k and v in a replay's histories and attending. A tape has one."""

    def record(
        self, inputs: Sequence[mx.array], output: mx.array, /
    ) -> tuple[Tape, bool, list[str]]:
        """Return the tape, whether `chain` takes it, and the kinds of node left to MLX."""

    def replay(
        self,
        tape: Tape,
        inputs: Sequence[mx.array],
        fill: Callable[[int, list[mx.array]], mx.array],
        trees: Sequence[Rows],
        histories: Sequence[History],
        /,
    ) -> list[mx.array]:
        """Return the output, and then each history's keys and values with the new rows in them."""

    def chain(
        self,
        tapes: Sequence[Tape],
        inputs: Sequence[mx.array],
        trees: Sequence[Rows],
        histories: Sequence[History],
        /,
    ) -> list[mx.array]:
        """Replay tapes as one node, each with the last one's output in the first input's place.

        Each tape that attends has a history for each tree. All outputs come before all histories.
        """
