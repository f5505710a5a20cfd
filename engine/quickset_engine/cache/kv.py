"""One attention layer's keys and values for one sequence."""

import copy
from collections.abc import Callable

import mlx.core as mx

from ..tree import MAX_ROWS
from .accepted import Accepted
from .interface import Tensors

NAMES = "keys", "values"
ROOM = 2 * MAX_ROWS  # slots that a sequence reserves beyond its tokens


def capacity_for(slots: int) -> int:
    """Growing copies the history, so it has to become rarer as that gets longer."""
    return slots + max(128, slots // 8)


class KeyValues:
    """`buffers` holds keys and values as [1, heads, capacity, dim], or keys that serve as both.

    The first `past` slots are history, and row i of the current tree is in slot `past + i`. MLX
    updates a buffer in place only while nothing else refers to it, so no slice of one is ever kept.

    With a window, slots that no row can see any more are dropped whenever the buffers are full. The
    rest stay in order, unlike in a ring, so that the window can go by position.
    """

    def __init__(
        self,
        window: int | None = None,
        pack: Callable[[mx.array], mx.array] | None = None,
        move: Callable[..., mx.array] | None = None,
    ) -> None:
        self.window = window
        self.pack = pack  # to 8 bits. A row is read back from its slot, so it is the same in a tree
        self.move = move  # a `move_slots` that works in place
        self.buffers: list[mx.array] = []
        self.past = 0
        self._reserved = 0  # slots, for when the first write shows their shape
        # Without that, the tree's rows once more: gathering from a buffer would make MLX copy it.
        self._rows: list[tuple[mx.array, ...]] = []

    @property
    def arrays(self) -> list[mx.array]:
        return self.buffers

    @property
    def needs_snapshots(self) -> bool:
        return self.window is not None

    def make_room(self, start: int, nodes: int, *rows: mx.array) -> None:
        """For a tree of which `start` rows are stored. `rows` show what each buffer holds."""
        if not self.buffers:
            self.buffers = [array[:, :, :0] for array in self._as_stored(rows)]
        if self.past + nodes > self.buffers[0].shape[2]:
            self._keep_visible(start)
            spare = capacity_for(max(self.past + nodes, self._reserved)) - self.past - start
            self.buffers = [_padded(buffer, spare) for buffer in self.buffers]

    def write(self, start: int, *rows: mx.array) -> None:
        """Store the tree's rows from `start` on: an array for each buffer."""
        nodes = start + rows[0].shape[2]
        self.make_room(start, nodes, *rows)
        rows = self._as_stored(rows)
        for buffer, array in zip(self.buffers, rows, strict=True):
            buffer[:, :, self.past + start : self.past + nodes] = array
        if not self.move:
            self._rows.append(rows)

    def commit(self, path: Accepted) -> None:
        """Compact the path into the slots that follow the history."""
        end = self.past + path.length
        if (moved := path.misplaced) is not None and self.move:
            self.buffers = [self.move(buffer, self.past, path.numbers) for buffer in self.buffers]
        elif moved is not None:
            for buffer, parts in zip(self.buffers, zip(*self._rows, strict=True), strict=True):
                rows = mx.take(mx.concatenate(list(parts), axis=2), moved, axis=2)
                buffer[:, :, end - moved.size : end] = rows
        self.past, self._rows = end, []

    def flush(self) -> None:
        pass

    def emptied(self) -> "KeyValues":
        return KeyValues(self.window, self.pack, self.move)

    def reserve(self, slots: int) -> None:
        """A window makes its own room, by dropping slots."""
        self._reserved = 0 if self.window else slots
        for index in range(len(self.buffers)):
            if (size := self.buffers[index].shape[2]) < self._reserved:
                self.buffers[index] = _padded(self.buffers[index], capacity_for(slots) - size)
                mx.eval(self.buffers[index])

    def slots(self, start: int, end: int) -> Tensors:
        return {} if self.window else self._between(start, end)

    def snapshot(self) -> Tensors:
        return self._between(max(0, self.past - self.window + 1), self.past) if self.window else {}

    def restore(self, length: int, tensors: Tensors) -> None:
        # A write replaces what an array object holds, so the store must not have the same object.
        self.buffers = [copy.copy(tensors[name]) for name in NAMES if name in tensors]
        self.past = self.buffers[0].shape[2] if self.window else length

    def footprint(self, tokens: int, rows: int) -> int:
        """Bytes for so much history, during a pass of so many rows."""
        slot = sum(buffer.nbytes // buffer.shape[2] for buffer in self.buffers)
        held = min(tokens, self.window) + rows if self.window else tokens + ROOM
        return slot * (capacity_for(held) + rows)

    def _as_stored(self, rows: tuple[mx.array, ...]) -> tuple[mx.array, ...]:
        return tuple(map(self.pack, rows)) if self.pack else rows

    def _between(self, start: int, end: int) -> Tensors:
        return {n: buffer[:, :, start:end] for n, buffer in zip(NAMES, self.buffers, strict=False)}

    def _keep_visible(self, rows: int) -> None:
        drop = max(0, self.past - self.window + 1) if self.window else 0
        self.buffers = [buffer[:, :, drop : self.past + rows] for buffer in self.buffers]
        self.past -= drop


def _padded(buffer: mx.array, slots: int) -> mx.array:
    return mx.pad(buffer, [(0, 0), (0, 0), (0, slots), (0, 0)])
