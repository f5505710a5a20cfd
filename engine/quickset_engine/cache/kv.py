"""One attention layer's keys and values for one sequence."""

import copy

import mlx.core as mx

from .accepted import Accepted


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

    def __init__(self, window: int | None = None) -> None:
        self.window = window
        self.buffers: list[mx.array] = []
        self.past = 0
        self._dropped = 0
        # The tree's rows once more. Gathering them from the buffers would make MLX copy those.
        self._rows: list[tuple[mx.array, ...]] = []

    @property
    def arrays(self) -> list[mx.array]:
        return self.buffers

    @property
    def needs_snapshots(self) -> bool:
        return self.window is not None

    def write(self, start: int, *rows: mx.array) -> None:
        """Store the tree's rows from `start` on: an array for each buffer."""
        nodes = start + rows[0].shape[2]
        if not self.buffers:
            self.buffers = [array[:, :, :0] for array in rows]
        if self.past + nodes > self.buffers[0].shape[2]:
            self._keep_visible(start)
            spare = capacity_for(self.past + nodes) - self.past - start
            padding = [(0, 0), (0, 0), (0, spare), (0, 0)]
            self.buffers = [mx.pad(buffer, padding) for buffer in self.buffers]
        for buffer, array in zip(self.buffers, rows, strict=True):
            buffer[:, :, self.past + start : self.past + nodes] = array
        self._rows.append(rows)

    def commit(self, path: Accepted) -> None:
        """Compact the path into the slots that follow the history."""
        self.past += path.length
        if (moved := path.misplaced) is not None:
            for buffer, parts in zip(self.buffers, zip(*self._rows, strict=True), strict=True):
                rows = mx.take(mx.concatenate(list(parts), axis=2), moved, axis=2)
                buffer[:, :, self.past - moved.size : self.past] = rows
        self._rows = []

    def flush(self) -> None:
        pass

    def emptied(self) -> "KeyValues":
        return KeyValues(self.window)

    def can_rewind(self, tokens: int) -> bool:
        return not self._dropped or self.past - tokens >= (self.window or 0) - 1

    def fork(self, rewind: int = 0) -> "KeyValues":
        """Shares the buffers if they are nearly full, and otherwise copies the part in use.

        A write copies shared buffers too, unless the other side is gone by then.
        """
        twin = copy.copy(self)
        twin.past -= rewind
        twin._rows = []
        twin.buffers = [copy.copy(buffer) for buffer in self.buffers]
        if self.buffers and (self.window or self.buffers[0].shape[2] > 1.2 * twin.past):
            twin._keep_visible(0)
            twin.buffers = [mx.contiguous(buffer) for buffer in twin.buffers]
        return twin

    def footprint(self, tokens: int, rows: int) -> int:
        """Bytes for so much history, during a pass of so many rows."""
        slot = sum(buffer.nbytes // buffer.shape[2] for buffer in self.buffers)
        return slot * (capacity_for(min(tokens, self.window or tokens) + rows) + rows)

    def _keep_visible(self, rows: int) -> None:
        drop = max(0, self.past - self.window + 1) if self.window else 0
        self.buffers = [buffer[:, :, drop : self.past + rows] for buffer in self.buffers]
        self.past -= drop
        self._dropped += drop
