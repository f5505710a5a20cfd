"""All layers' caches for one sequence."""

from collections.abc import Sequence
from typing import TypeVar

import mlx.core as mx

from .accepted import Accepted
from .kv import KeyValues
from .recurrent import RecurrentState

Layer = KeyValues | RecurrentState
Saved = TypeVar("Saved")

MAX_MARKS = 5


def thin_out(marks: dict[int, Saved], most: int) -> dict[int, Saved]:
    """Keep the newest marks, and the first, which usually ends a shared system prompt."""
    first, *others = sorted(marks)
    return {length: marks[length] for length in (first, *others[1 - most :])}


class TreeCache:
    def __init__(self, layers: list[Layer]) -> None:
        self.layers = layers
        self.length = 0
        self.rows = 0  # computed, but not committed
        self.row_taps: list[mx.array] = []  # of those rows
        self.taps: list[mx.array] = []
        self._marks: dict[int, dict[int, Layer]] = {}  # length -> the layers that need marks

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays())

    def commit(self, path: Sequence[int]) -> None:
        if not self.rows:
            return
        accepted = Accepted(path)
        for layer in self.layers:
            layer.commit(accepted)
        if self.row_taps and path:
            self.taps.append(mx.concatenate(self.row_taps)[accepted.rows])
        self.length += len(path)
        self.rows, self.row_taps = 0, []

    def flush(self) -> None:
        for layer in self.layers:
            layer.flush()
        mx.eval(self._arrays())

    def mark(self) -> None:
        if saved := {i: layer.fork() for i, layer in enumerate(self.layers) if layer.needs_marks}:
            self._marks = thin_out(self._marks | {self.length: saved}, MAX_MARKS)
            self.flush()

    def resumable(self, limit: int) -> int:
        length = min(limit, self.length)
        if all(layer.can_rewind(self.length - length) for layer in self.layers):
            return length
        return max((mark for mark in self._marks if mark <= length), default=0)

    def fork(self, length: int) -> "TreeCache":
        if length == 0:
            return TreeCache([layer.emptied() for layer in self.layers])
        saved = self._marks.get(length, {})
        twin = TreeCache(
            [
                saved[index].fork() if index in saved else layer.fork(self.length - length)
                for index, layer in enumerate(self.layers)
            ]
        )
        twin.length = length
        twin._marks = {mark: layers for mark, layers in self._marks.items() if mark <= length}
        return twin

    def _arrays(self) -> list[mx.array]:
        marked = [layer for layers in self._marks.values() for layer in layers.values()]
        return [*(a for layer in (*self.layers, *marked) for a in layer.arrays), *self.taps]
