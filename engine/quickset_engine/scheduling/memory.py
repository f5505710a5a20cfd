"""Divides `--memory` between weights, working buffers and caches."""

import bisect
import logging
from collections.abc import Callable
from functools import cache

import mlx.core as mx

from ..backends import Backend, machine
from ..errors import LoadError
from ..models import Checkpoint
from ..tree import MAX_ROWS

log = logging.getLogger(__name__)

# Where attention is not fused, it holds a score for each head, row and key at once.
MAX_SCORES = 1 << 27


def size_text(nbytes: float) -> str:
    return f"{nbytes / 1e9:.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"


class Memory:
    """Made before the weights are loaded, and allotted afterwards."""

    def __init__(
        self, limit: int | None, checkpoint: Checkpoint, context: int, backend: Backend
    ) -> None:
        self.limit = limit or machine.safe_memory()
        self.weights = self.for_caches = 0
        self.capacity = context  # tokens that one sequence can grow to
        self._heads = int(checkpoint.text_config.get("num_attention_heads") or 32)
        self._keeps_scores = not backend.traits.fused_attention
        self._chunk = backend.traits.prefill_rows

        buffer_cache = min(self.limit // 32, backend.traits.buffer_cache)
        mx.set_cache_limit(buffer_cache)  # or MLX keeps freed buffers until memory is full
        # A few layers' activations are alive at once, and a few float32 copies of the logits.
        activations = 200 * self._chunk * int(checkpoint.text_config.get("hidden_size") or 4096)
        logits = 16 * MAX_ROWS * checkpoint.vocab
        scores = 4 * min(MAX_SCORES, self._heads * self._chunk * context) * self._keeps_scores
        self._working = buffer_cache + activations + logits + scores
        self._before = mx.get_active_memory()

    def require(self, weights: int) -> None:
        if weights + self._working >= self.limit:
            raise LoadError(
                f"{size_text(self.limit)} of memory is too little: the weights take"
                f" {size_text(weights)} and a pass {size_text(self._working)}; see --memory"
            )

    def allot(self, footprint: Callable[[int, int], int]) -> None:
        """`footprint(tokens, rows)` is what one sequence takes, in the target and the drafters."""
        self._footprint = cache(footprint)
        self.weights = max(0, mx.get_active_memory() - self._before)
        self.require(self.weights + self.needed(2))
        self.for_caches = self.limit - self.weights - self._working
        fits = bisect.bisect_right(range(self.capacity + 1), self.for_caches, key=self.needed) - 1
        if fits < self.capacity:
            log.warning("%s of memory holds %d tokens of context", size_text(self.limit), fits)
            self.capacity = fits

    def needed(self, tokens: int) -> int:
        tokens += -tokens % 16  # so that most rounds find the answer remembered
        return self._footprint(tokens, min(max(tokens, MAX_ROWS), self._chunk))

    def prefill_rows(self, past: int, uncomputed: int, hurried: bool) -> int:
        """The size of the next chunk. If others are waiting for their turn, it is short."""
        most = self._chunk // 4 if hurried else self._chunk
        if self._keeps_scores:
            most = min(most, max(16, MAX_SCORES // (self._heads * (past + most))))
        chunks = -(-uncomputed // most)
        return -(-uncomputed // chunks)  # even: a last chunk of a few rows costs a whole pass
