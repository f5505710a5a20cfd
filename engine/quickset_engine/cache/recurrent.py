"""One recurrent layer's state for one sequence."""

import mlx.core as mx

from ..backends import Backend, Layout
from ..backends.ops.reference import Pending
from ..tree import MAX_ROWS
from .accepted import Accepted
from .interface import Tensors


class RecurrentState:
    """A state per row would be far too large, and which rows count is known only after the pass.

    So a pass leaves `state` at the end of the history, and records three small vectors per row. The
    commit notes the path through them, and the next pass, or `flush`, folds it in.
    """

    needs_snapshots = True

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.history: mx.array | None = None  # the convolution's last inputs, [kernel_size - 1, C]
        self.state: mx.array | None = None  # [heads, value_dim, key_dim], if it has a recurrence
        self._pending: Pending | None = None
        self._inputs: dict[str, mx.array] = {}  # of the current tree's rows
        self._updates: mx.array | None = None

    @property
    def arrays(self) -> list[mx.array]:
        return [array for array in (self.history, self.state) if array is not None]

    def convolve(
        self, layout: Layout, x: mx.array, weight: mx.array, bias: mx.array | None
    ) -> mx.array:
        if self.history is None:
            self.history = mx.zeros((weight.shape[1] - 1, x.shape[1]), x.dtype)
        y, self._inputs["trail"] = self._backend.convolve(
            self._all_rows("x", x), self.history, weight, bias, layout
        )
        return y[layout.start :] if layout.start else y

    def windows(self, layout: Layout, x: mx.array, size: int) -> mx.array:
        """[rows, size, C]: each row's input, after those before it. For a convolution alone."""
        if self.history is None:
            self.history = mx.zeros((size - 1, x.shape[1]), x.dtype)
        self._inputs["trail"] = trail = mx.concatenate([self.history, self._all_rows("x", x)])
        return trail[layout.windows(size)[layout.start :]]

    def recur(
        self,
        layout: Layout,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        g: mx.array,
        beta: mx.array | None = None,
    ) -> mx.array:
        if self.state is None:
            self.state = mx.zeros((*v.shape[1:], k.shape[2]), mx.float32)
        rows = [self._all_rows(name, x) for name, x in zip("qkvg", (q, k, v, g), strict=True)]
        beta = None if beta is None else self._all_rows("beta", beta)
        y, self.state, self._updates = self._backend.recur(
            self.state, self._pending, *rows, beta, layout
        )
        self._pending = None
        return y[layout.start :] if layout.start else y

    def commit(self, path: Accepted) -> None:
        if path.length and self.history is not None and self._inputs:
            trail, size = self._inputs["trail"], len(self.history)
            # A slice costs no launch, but keeps the whole trail alive.
            is_one_row = len(trail) == size + 1
            self.history = trail[1:] if is_one_row else mx.take(trail, path.tail(size), axis=0)
        if path.length and self._updates is not None:
            self._pending = self._inputs["g"], self._updates, self._inputs["k"], path.rows
        self._inputs, self._updates = {}, None

    def flush(self) -> None:
        if self._pending:
            self.state, self._pending = self._backend.fold(self.state, self._pending), None

    def emptied(self) -> "RecurrentState":
        return RecurrentState(self._backend)

    def reserve(self, tokens: int) -> None:
        pass

    def slots(self, start: int, end: int) -> Tensors:
        return {}

    def snapshot(self) -> Tensors:
        """A kernel writes a state in place only if nothing else refers to it."""
        self.flush()
        parts = {"history": self.history, "state": self.state}
        return {name: array for name, array in parts.items() if array is not None}

    def restore(self, length: int, tensors: Tensors) -> None:
        self.history, self.state = tensors.get("history"), tensors.get("state")

    def footprint(self, tokens: int, rows: int) -> int:
        """The state before and after a fold, and the records of a pass of so many rows."""
        assert self.history is not None
        records = rows if self._backend.traits.prefill_records else min(rows, MAX_ROWS)
        return 2 * sum(array.nbytes for array in self.arrays) + records * 12 * self.history.shape[1]

    def _all_rows(self, name: str, x: mx.array) -> mx.array:
        """A tree that grows runs again from its root, as the earlier rows' states are gone."""
        self._inputs[name] = mx.concatenate([self._inputs[name], x]) if name in self._inputs else x
        return self._inputs[name]
