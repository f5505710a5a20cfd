"""Divides `--memory` between weights, a pass's working buffers, and caches."""

import bisect
from collections.abc import Callable, Sequence
from functools import cache

from ..backends import Traits, machine
from ..checkpoints.shape import Shape
from ..errors import LoadError
from ..options import Options
from ..tree import MAX_ROWS

# Where attention is not fused, it holds a score for each head, row and key at once.
MAX_SCORES = 1 << 27
LEAST_CHUNK = 512  # rows, down to which a chunk shrinks before the context does
LOGIT_BYTES = 16  # a few float32 copies, for penalties, masks and noise

# The bytes of one sequence of so many tokens, during a pass of so many rows.
Footprint = Callable[[int, int], int]


def size_text(nbytes: float) -> str:
    return f"{nbytes / 1e9:.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"


class Memory:
    """One model's division of the limit. It asks nothing of MLX, and so needs no weights."""

    def __init__(
        self,
        options: Options,
        traits: Traits,
        shape: Shape,
        weights: int,
        footprints: Sequence[Footprint],
    ) -> None:
        self.limit = options.memory or machine.safe_memory()
        self.weights = weights
        self.context = options.context or shape.context
        self.buffer_cache = min(self.limit // 32, traits.buffer_cache)  # of freed buffers
        self.itemsize = shape.itemsize
        self._shape, self._traits, self._kv_bits = shape, traits, options.kv_bits
        self._footprint = cache(lambda tokens, rows: sum(f(tokens, rows) for f in footprints))
        self._verify_rows = max(MAX_ROWS, (options.rows or 1) * options.max_batch)
        is_fused = shape.head_dim in traits.fused_dims and not shape.has_softcap
        self._chunk_keeps_scores = not (traits.fused_attention or is_fused)
        self._chunk = traits.prefill_rows
        # Where chunks change the rounding, their size must not depend on other requests.
        is_always_hurried = traits.can_pin_bits and options.drafter != "none"
        while (
            self._chunk > LEAST_CHUNK and 2 * self._activations(self._chunk) > self.limit - weights
        ):
            self._chunk //= 2
        self._longest = self._chunk // 4 if is_always_hurried else self._chunk

        # The tokens that one sequence can grow to. Without room for two, nothing can be served.
        room = self.limit - self.buffer_cache
        fits = bisect.bisect_right(range(self.context + 1), room, key=self.peak) - 1
        self.capacity = fits if fits >= 2 else 0
        self.for_caches = room - weights - self.working(self.capacity)

    def require_room(self) -> None:
        if not self.capacity:
            rest = self.peak(2) - self.weights + self.buffer_cache
            raise LoadError(
                f"{size_text(self.limit)} of memory is too little: the weights take"
                f" {size_text(self.weights)} and a pass {size_text(rest)}; see --memory"
            )

    def peak(self, tokens: int) -> int:
        """The most that MLX has in use for one sequence of this length."""
        return self.weights + self.working(tokens) + self.needed(tokens)

    def working(self, tokens: int) -> int:
        """For a pass, or for the copy of one layer's slots between two passes."""
        shape, chunk = self._shape, self._chunk
        score = 2 * shape.itemsize  # and its weight
        prefill = self._activations(self._longest)
        verify = self._activations(chunk // 4 + self._verify_rows)  # with a short chunk beside it
        verify += LOGIT_BYTES * self._verify_rows * shape.vocab
        if self._chunk_keeps_scores:
            prefill += score * min(MAX_SCORES, shape.heads * min(self._longest, tokens) * tokens)
            verify += score * min(MAX_SCORES, shape.heads * min(chunk // 4, tokens) * tokens)
        unpacked = 0
        if not self._traits.fused_attention:
            verify += score * shape.heads * self._verify_rows * tokens
            unpacked = 4 * shape.head_dim * shape.itemsize * tokens if self._kv_bits else 0
        itemsize = 1 if self._kv_bits else shape.itemsize
        copy = shape.kv_heads * shape.head_dim * itemsize * tokens * 5 // 4
        return max(prefill + unpacked, verify + unpacked, copy)

    def needed(self, tokens: int) -> int:
        """For one sequence's caches, in the target and the drafters."""
        tokens += -tokens % 16  # so that most rounds find the answer remembered
        return self._footprint(tokens, min(max(tokens, MAX_ROWS), self._longest))

    def prefill_rows(self, past: int, uncomputed: int, hurried: bool) -> int:
        """The size of the next chunk. If others are waiting for their turn, it is short."""
        most = self._chunk // 4 if hurried else self._longest
        most = min(most, max(MAX_ROWS + 1, self._traits.most_pairs // (past + most)))
        if self._chunk_keeps_scores:
            most = min(most, max(16, MAX_SCORES // (self._shape.heads * (past + most))))
        chunks = -(-uncomputed // most)
        return -(-uncomputed // chunks)  # even: a last chunk of a few rows costs a whole pass

    def _activations(self, rows: int) -> int:
        """MLX allocates ahead of the device, so a few layers' are alive at once."""
        shape = self._shape
        return min(shape.layers, 3) * rows * shape.itemsize * (14 * shape.width + 3 * shape.inner)
