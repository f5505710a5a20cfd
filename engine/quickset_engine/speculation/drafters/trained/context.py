"""What a drafter that reads the target's hidden states keeps for one sequence."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ....cache import Tensors
from ....cache.kv import KeyValues
from ....cache.tree_cache import TreeCache
from ....seq import Seq
from ....tree import MAX_ROWS
from ...builder import Node

BACKLOG = MAX_ROWS  # uncomputed rows that a step takes in along the way: any one round's
MAX_QUEUED = 128  # rounds' hidden states that may wait for a drafter which is being skipped


class AuxContext:
    """A row for each token of the target's history: first those in `cache`, then `uncomputed`.

    A pass leaves its rows uncommitted, the uncomputed ones first and its guesses after them. The
    next `take` keeps the former. So the newest row is always among the uncomputed, as raw hidden
    states. A drafter that does not rewind has that row in its snapshots, and its slots lag by one.
    """

    reads_prompt = True

    def __init__(
        self, drafter: "HiddenStateDrafter", cache: TreeCache, uncomputed: mx.array
    ) -> None:
        self.aux_layers = drafter.aux_layers
        self.queued: list[mx.array] = []
        self.cache = cache
        self.uncomputed = uncomputed  # [rows, aux_layers * width]
        self.num_computed = 0  # of those, by a pass
        self.tokens: Sequence[int] = ()  # of the sequence, as of the last `catch_up`
        # For a drafter that grows a tree: each node's row in the cache, and its output.
        self.grown: dict[Node, tuple[int, mx.array]] = {}
        self.ahead: tuple[int, Any] = -1, None  # a round, and the guesses that are queued for it
        self._drafter = drafter
        self._lag = 0 if drafter.is_trimmable else 1
        self._has_slots = 0  # rows

    @property
    def length(self) -> int:
        return self.cache.length + len(self.uncomputed)

    def take(self) -> None:
        """Drop the last pass's guesses, and append the rows that the target has accepted since."""
        self.keep(self.num_computed if self.queued else 0)
        rows = mx.concatenate([self.uncomputed, *self.queued])
        self.uncomputed, self._has_slots = rows.astype(self.uncomputed.dtype), self.cache.length
        self.queued.clear()

    def keep(self, count: int) -> None:
        """Make the first rows of the last pass history."""
        self.cache.commit(range(count))
        self.uncomputed = mx.contiguous(self.uncomputed[count:])  # a view would hold a whole chunk
        self.num_computed, self.grown = 0, {}

    def compute(self) -> None:
        """Make all rows but the newest history. Without a lag, that one gets its slots too."""
        if self._has_slots < self.length - self._lag:
            self.keep(0)  # a step that no pass of the target followed has left its rows
            self._drafter.compute(self, self.tokens, len(self.uncomputed) - self._lag)
            self.keep(len(self.uncomputed) - 1)
            self._has_slots = self.length - self._lag
            mx.async_eval(self.uncomputed)
            self.cache.flush()

    def slots(self, start: int, end: int) -> Tensors:
        self.compute()
        return self.cache.slots(max(0, start - self._lag), end - self._lag)

    def snapshot(self) -> Tensors:
        if not self._lag:
            return {}
        self.compute()
        return self.cache.snapshot() | {"newest": self.uncomputed}

    def restore(self, length: int, tensors: Tensors) -> None:
        self.uncomputed = tensors.pop("newest") if self._lag else self.uncomputed
        self.cache.restore(length - self._lag, tensors)
        self._has_slots = self.cache.length

    def reserve(self, tokens: int) -> None:
        self.cache.reserve(tokens)


def aux_footprint(layers: Sequence[KeyValues], row_bytes: int, tokens: int, rows: int) -> int:
    """Auxiliary hidden states are held twice while they are joined."""
    queued = 2 * (rows + MAX_QUEUED) * row_bytes
    return queued + sum(layer.footprint(tokens, rows + BACKLOG) for layer in layers)


class HiddenStateDrafter(ABC):
    """The half of `Drafter` that looks after a `AuxContext`."""

    name: str
    aux_layers: Sequence[int]
    is_free = False

    def __init__(
        self, windows: Sequence[int | None], width: int, dtype: mx.Dtype, needs_newest: bool
    ) -> None:
        """`windows` are those of its layers, and `width` is that of all the states it reads."""
        self.is_trimmable = not (needs_newest or any(windows))
        self._windows = windows
        self._no_rows = mx.zeros((0, width), dtype)
        # Its arrays show their shapes.
        self._specimen = specimen = self.new_state()
        specimen.tokens, specimen.queued = [0, 0], [mx.zeros((2, width))]
        specimen.take()
        specimen.compute()

    @abstractmethod
    def compute(self, context: AuxContext, tokens: Sequence[int], count: int) -> None:
        """Run the first `count` uncomputed rows into the cache, guessing nothing."""

    def new_state(self) -> AuxContext:
        cache = TreeCache([KeyValues(window) for window in self._windows])
        return AuxContext(self, cache, self._no_rows)

    def footprint(self, tokens: int, rows: int) -> int:
        layers = [layer for layer in self._specimen.cache.layers if isinstance(layer, KeyValues)]
        return aux_footprint(layers, self._specimen.uncomputed.nbytes, tokens, rows)

    def catch_up(self, seq: Seq) -> None:
        context: AuxContext = seq.drafting[self.name]
        context.tokens = seq.tokens
        context.take()
        if len(context.uncomputed) > BACKLOG:
            context.compute()
