"""What a drafter that reads the target's hidden states keeps for one sequence."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import mlx.core as mx

from ....cache.kv import KeyValues
from ....cache.tree_cache import MAX_SNAPSHOTS, TreeCache, thin_out
from ....seq import Seq
from ....tree import MAX_ROWS
from ...builder import Node

BACKLOG = MAX_ROWS  # uncomputed rows that a step takes in along the way: any one round's
MAX_QUEUED = 128  # rounds' taps that may wait for a drafter which is being skipped


class TappedContext:
    """A row for each token of the target's history: first those in `cache`, then `uncomputed`.

    A pass leaves its rows uncommitted, the uncomputed ones first and its guesses after them. The
    next `take` keeps the former. So the newest row is always among the uncomputed, as raw hidden
    states. A drafter that `needs_newest` row in that form can only go back to a snapshot.
    """

    def __init__(
        self, cache: TreeCache, uncomputed: mx.array, taps: Sequence[int], needs_newest: bool
    ) -> None:
        self.taps = taps
        self.queued: list[mx.array] = []
        self.cache = cache
        self.uncomputed = uncomputed  # [rows, taps * width]
        self.num_computed = 0  # of those, by a pass
        # For a drafter that grows a tree: each node's row in the cache, and its output.
        self.grown: dict[Node, tuple[int, mx.array]] = {}
        self._needs_newest = needs_newest
        self._snapshots: dict[int, mx.array] = {}  # length -> what was uncomputed

    @property
    def length(self) -> int:
        return self.cache.length + len(self.uncomputed)

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes + sum(
            a.nbytes for a in (self.uncomputed, *self.queued, *self._snapshots.values())
        )

    def take(self) -> None:
        """Drop the last pass's guesses, and append the rows that the target has accepted since."""
        self.keep(self.num_computed if self.queued else 0)
        self.uncomputed = mx.concatenate([self.uncomputed, *self.queued]).astype(
            self.uncomputed.dtype
        )
        self.queued.clear()

    def keep(self, count: int) -> None:
        """Make the first rows of the last pass history."""
        self.cache.commit(range(count))
        self.uncomputed = mx.contiguous(self.uncomputed[count:])  # a view would hold a whole chunk
        self.num_computed, self.grown = 0, {}

    def snapshot(self) -> None:
        self.cache.snapshot()
        self._snapshots = thin_out(self._snapshots | {self.length: self.uncomputed}, MAX_SNAPSHOTS)

    def resumable(self, limit: int) -> int:
        length = min(limit, self.length)
        if length > self.cache.length:
            return length
        if not self._needs_newest and self._can_rewind(length):
            return length
        return max(self._snapshots_up_to(length), default=0)

    def fork(self, length: int) -> "TappedContext":
        snapshots = self._snapshots_up_to(length)
        uncomputed = snapshots.get(length, self.uncomputed[: max(0, length - self.cache.length)])
        twin = TappedContext(
            self.cache.fork(length - len(uncomputed)), uncomputed, self.taps, self._needs_newest
        )
        twin._snapshots = snapshots
        return twin

    def _snapshots_up_to(self, length: int) -> dict[int, mx.array]:
        """The cache has its own, before the uncomputed rows, and may have dropped others."""
        snapshots = self._snapshots.items()
        return {
            at: rows for at, rows in snapshots if at <= length and self._can_rewind(at - len(rows))
        }

    def _can_rewind(self, length: int) -> bool:
        return self.cache.resumable(length) == length


class TappingDrafter(ABC):
    """The half of `Drafter` that looks after a `TappedContext`."""

    name: str
    taps: Sequence[int]
    is_free = False

    def __init__(
        self, windows: Sequence[int | None], width: int, dtype: mx.Dtype, needs_newest: bool
    ) -> None:
        """`windows` are those of its layers, and `width` is that of all its taps together."""
        self.rewinds = not (needs_newest or any(windows))
        self._windows = windows
        self._no_rows = mx.zeros((0, width), dtype)
        self._needs_newest = needs_newest
        # Its arrays show their shapes.
        self._specimen = self.new_state()
        self._specimen.queued.append(mx.zeros((2, width)))
        self._specimen.take()
        self._flush(self._specimen, [0, 0])

    @abstractmethod
    def _compute(self, context: TappedContext, tokens: Sequence[int], count: int) -> None:
        """Run the first `count` uncomputed rows into the cache, guessing nothing."""

    def new_state(self) -> TappedContext:
        cache = TreeCache([KeyValues(window) for window in self._windows])
        return TappedContext(cache, self._no_rows, self.taps, self._needs_newest)

    def footprint(self, tokens: int, rows: int) -> int:
        copies = 1 + MAX_SNAPSHOTS
        waiting = 2 * (rows + MAX_QUEUED) + copies * BACKLOG
        return waiting * self._specimen.uncomputed.nbytes + sum(
            layer.footprint(tokens, rows + BACKLOG) * (copies if layer.needs_snapshots else 1)
            for layer in self._specimen.cache.layers
        )

    def catch_up(self, seq: Seq) -> None:
        context: TappedContext = seq.drafting[self.name]
        context.take()
        if len(context.uncomputed) > BACKLOG:
            self._flush(context, seq.tokens)

    def _flush(self, context: TappedContext, tokens: Sequence[int]) -> None:
        count = len(context.uncomputed) - 1
        self._compute(context, tokens, count)
        context.keep(count)
        mx.async_eval(context.uncomputed)
        context.cache.flush()
