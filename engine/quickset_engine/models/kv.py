"""One attention layer's keys and values for one sequence."""

from collections.abc import Sequence

import mlx.core as mx

GROWTH = 256  # slots


class KeyValues:
    """`buffers` holds keys and values as [1, heads, capacity, dim].

    The first `past` slots are history, and row i of the current tree is in slot `past + i`. MLX
    updates a buffer in place only while nothing else refers to it, so no slice of one is ever kept.
    """

    def __init__(self) -> None:
        self.buffers: list[mx.array] = []
        self.past = 0
        # The tree's rows once more. Gathering them from the buffers would make MLX copy those.
        self._rows: list[tuple[mx.array, mx.array]] = []

    def write(self, start: int, keys: mx.array, values: mx.array) -> None:
        """Store the tree's rows from `start` on."""
        begin, end = self.past + start, self.past + start + keys.shape[2]
        if not self.buffers:
            self.buffers = [keys[:, :, :0], values[:, :, :0]]
        if end > self.buffers[0].shape[2]:
            spare = end - begin + max(GROWTH, end // 4)
            padding = [(0, 0), (0, 0), (0, spare), (0, 0)]
            self.buffers = [mx.pad(buffer[:, :, :begin], padding) for buffer in self.buffers]
        self.buffers[0][:, :, begin:end] = keys
        self.buffers[1][:, :, begin:end] = values
        self._rows.append((keys, values))

    def commit(self, path: Sequence[int], moved: mx.array | None) -> None:
        """Compact the path. `moved` is its tail: the rows that are not in their slots yet."""
        self.past += len(path)
        if moved is not None:
            for buffer, parts in zip(self.buffers, zip(*self._rows, strict=True), strict=True):
                rows = mx.take(mx.concatenate(list(parts), axis=2), moved, axis=2)
                buffer[:, :, self.past - moved.size : self.past] = rows
        self._rows = []
