"""All layers' caches for one sequence."""

from collections.abc import Mapping, Sequence

import mlx.core as mx

from .accepted import Accepted
from .interface import Subscriber, Tensors, nested, unnested
from .kv import KeyValues
from .recurrent import RecurrentState

Layer = KeyValues | RecurrentState


class TreeCache:
    def __init__(self, layers: list[Layer]) -> None:
        self.layers = layers
        self.length = 0
        self.subscribers: Sequence[Subscriber] = ()
        self.adapters: Mapping[str, float] = {}
        self._rows = 0
        self._aux_states: list[Sequence[mx.array]] = []  # of those rows: by pass, and by subscriber

    @property
    def rows(self) -> int:
        """Computed, but not committed."""
        return self._rows

    def hold(self, rows: int, aux_states: Sequence[mx.array] = ()) -> None:
        """Note that a pass has left so many rows in all, and each subscriber's hidden states."""
        self._rows = rows
        self._aux_states.append(aux_states)

    def aux_states(self, subscriber: Subscriber) -> mx.array:
        """Return a subscriber's hidden states of all rows that await their verdict."""
        index = list(self.subscribers).index(subscriber)
        return mx.concatenate([of_pass[index] for of_pass in self._aux_states])

    def commit(self, path: Sequence[int]) -> None:
        if not self.rows:
            return
        accepted = Accepted(path)
        for layer in self.layers:
            layer.commit(accepted)
        for subscriber in self.subscribers if path else ():
            subscriber.queued.append(self.aux_states(subscriber)[accepted.rows])
        self.length += len(path)
        self._rows, self._aux_states = 0, []

    def flush(self) -> None:
        for layer in self.layers:
            layer.flush()
        queued = [subscriber.queued for subscriber in self.subscribers]
        mx.eval([layer.arrays for layer in self.layers], queued)

    def reserve(self, tokens: int) -> None:
        for layer in self.layers:
            layer.reserve(tokens)

    def slots(self, start: int, end: int) -> Tensors:
        return nested(enumerate(layer.slots(start, end) for layer in self.layers))

    def snapshot(self) -> Tensors:
        return nested(enumerate(layer.snapshot() for layer in self.layers))

    def restore(self, length: int, tensors: Tensors) -> None:
        self.length = length
        for index, own in unnested(tensors).items():
            self.layers[int(index)].restore(length, own)
