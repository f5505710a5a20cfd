"""All layers' caches for one sequence."""

from collections.abc import Sequence
from typing import TypeVar

import mlx.core as mx

from .accepted import Accepted
from .interface import Subscriber
from .kv import KeyValues
from .recurrent import RecurrentState

Layer = KeyValues | RecurrentState
Saved = TypeVar("Saved")

MAX_SNAPSHOTS = 5


def thin_out(snapshots: dict[int, Saved], most: int) -> dict[int, Saved]:
    """Keep the newest snapshots, and the first, which usually ends a shared system prompt."""
    first, *others = sorted(snapshots)
    return {length: snapshots[length] for length in (first, *others[1 - most :])}


class TreeCache:
    def __init__(self, layers: list[Layer]) -> None:
        self.layers = layers
        self.length = 0
        self.subscribers: Sequence[Subscriber] = ()
        self._rows = 0
        self._tapped: list[Sequence[mx.array]] = []  # of those rows: by pass, and by subscriber
        self._snapshots: dict[
            int, dict[int, Layer]
        ] = {}  # length -> the layers that need snapshots

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays())

    @property
    def rows(self) -> int:
        """Computed, but not committed."""
        return self._rows

    def hold(self, rows: int, tapped: Sequence[mx.array] = ()) -> None:
        """Note that a pass has left so many rows in all, and its taps for each subscriber."""
        self._rows = rows
        self._tapped.append(tapped)

    def commit(self, path: Sequence[int]) -> None:
        if not self.rows:
            return
        accepted = Accepted(path)
        for layer in self.layers:
            layer.commit(accepted)
        for index, subscriber in enumerate(self.subscribers if path else ()):
            hidden = mx.concatenate([tapped[index] for tapped in self._tapped])
            subscriber.queued.append(hidden[accepted.rows])
        self.length += len(path)
        self._rows, self._tapped = 0, []

    def flush(self) -> None:
        for layer in self.layers:
            layer.flush()
        mx.eval(self._arrays(), [subscriber.queued for subscriber in self.subscribers])

    def snapshot(self) -> None:
        if saved := {
            i: layer.fork() for i, layer in enumerate(self.layers) if layer.needs_snapshots
        }:
            self._snapshots = thin_out(self._snapshots | {self.length: saved}, MAX_SNAPSHOTS)
            self.flush()

    def resumable(self, limit: int) -> int:
        length = min(limit, self.length)
        if all(layer.can_rewind(self.length - length) for layer in self.layers):
            return length
        return max((snapshot for snapshot in self._snapshots if snapshot <= length), default=0)

    def fork(self, length: int) -> "TreeCache":
        if length == 0:
            return TreeCache([layer.emptied() for layer in self.layers])
        saved = self._snapshots.get(length, {})
        twin = TreeCache(
            [
                saved[index].fork() if index in saved else layer.fork(self.length - length)
                for index, layer in enumerate(self.layers)
            ]
        )
        twin.length = length
        twin._snapshots = {
            snapshot: layers for snapshot, layers in self._snapshots.items() if snapshot <= length
        }
        return twin

    def _arrays(self) -> list[mx.array]:
        saved = [layer for layers in self._snapshots.values() for layer in layers.values()]
        return [array for layer in (*self.layers, *saved) for array in layer.arrays]
