"""What a drafter that reads the target's hidden states keeps for one sequence."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import mlx.core as mx

from ....cache.kv import KeyValues
from ....cache.tree_cache import MAX_MARKS, TreeCache, thin_out
from ....seq import Seq
from ...budget import MAX_ROWS
from ...builder import Node

BACKLOG = MAX_ROWS  # unread rows that a step takes in along the way: any one round's
MAX_QUEUED = 128  # rounds' taps that may wait for a drafter which is being skipped


class Context:
    """A row for each token of the target's history: first those in `cache`, then `unread`.

    A pass leaves its rows uncommitted, the unread ones first and its guesses after them. The next
    `take` keeps the former. So the newest row is always among the unread, as raw hidden states.
    A drafter that `needs_newest` row in that form can therefore only go back to a mark.
    """

    def __init__(self, cache: TreeCache, unread: mx.array, needs_newest: bool) -> None:
        self.cache = cache
        self.unread = unread  # [rows, taps * width]
        self.num_read = 0  # of those, by a pass
        # For a drafter that grows a tree: each node's row in the cache, and its output.
        self.grown: dict[Node, tuple[int, mx.array]] = {}
        self._needs_newest = needs_newest
        self._marks: dict[int, mx.array] = {}  # length -> what was unread

    @property
    def length(self) -> int:
        return self.cache.length + len(self.unread)

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes + sum(a.nbytes for a in (self.unread, *self._marks.values()))

    def take(self, taps: Sequence[mx.array]) -> None:
        """Drop the last pass's guesses, and append the rows that the target has accepted since."""
        self.keep(self.num_read if taps else 0)
        self.unread = mx.concatenate([self.unread, *taps]).astype(self.unread.dtype)

    def keep(self, count: int) -> None:
        """Make the first rows of the last pass history."""
        self.cache.commit(range(count))
        self.unread = mx.contiguous(self.unread[count:])  # a view would hold a whole chunk
        self.num_read, self.grown = 0, {}

    def mark(self) -> None:
        self.cache.mark()
        self._marks = thin_out(self._marks | {self.length: self.unread}, MAX_MARKS)

    def resumable(self, limit: int) -> int:
        length = min(limit, self.length)
        if length > self.cache.length:
            return length
        if not self._needs_newest and self._can_rewind(length):
            return length
        return max(self._marks_up_to(length), default=0)

    def fork(self, length: int) -> "Context":
        marks = self._marks_up_to(length)
        unread = marks.get(length, self.unread[: max(0, length - self.cache.length)])
        twin = Context(self.cache.fork(length - len(unread)), unread, self._needs_newest)
        twin._marks = marks
        return twin

    def _marks_up_to(self, length: int) -> dict[int, mx.array]:
        """The cache has its own marks, before the unread rows, and may have dropped others."""
        marks = self._marks.items()
        return {at: rows for at, rows in marks if at <= length and self._can_rewind(at - len(rows))}

    def _can_rewind(self, length: int) -> bool:
        return self.cache.resumable(length) == length


class TappingDrafter(ABC):
    """The half of `Drafter` that looks after a `Context`."""

    name: str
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
        self._specimen.take([mx.zeros((2, width))])
        self._flush(self._specimen, [0, 0])

    @abstractmethod
    def _read(self, context: Context, tokens: Sequence[int], count: int) -> None:
        """Run the first `count` unread rows into the cache, guessing nothing."""

    def new_state(self) -> Context:
        cache = TreeCache([KeyValues(window) for window in self._windows])
        return Context(cache, self._no_rows, self._needs_newest)

    def footprint(self, tokens: int, rows: int) -> int:
        copies = 1 + MAX_MARKS
        waiting = 2 * (rows + MAX_QUEUED) + copies * BACKLOG
        return waiting * self._specimen.unread.nbytes + sum(
            layer.footprint(tokens, rows + BACKLOG) * (copies if layer.needs_marks else 1)
            for layer in self._specimen.cache.layers
        )

    def catch_up(self, seq: Seq) -> None:
        context: Context = seq.drafting[self.name]
        context.take(seq.cache.taps)
        seq.cache.taps.clear()
        if len(context.unread) > BACKLOG:
            self._flush(context, seq.tokens)

    def _flush(self, context: Context, tokens: Sequence[int]) -> None:
        count = len(context.unread) - 1
        self._read(context, tokens, count)
        context.keep(count)
        mx.async_eval(context.unread)
        context.cache.flush()
