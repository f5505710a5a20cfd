"""Runs a prefill chunk's attention through MLX's fused kernel, which never holds the scores.

Left to itself, MLX fuses the larger head sizes only for very long chunks. The scores of an unfused
chunk grow with the history, so chunks would have to shrink as a prompt goes on.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import mlx.core as mx

from ...tree import MAX_ROWS, Tree
from ..autotune import Args, Size
from ..ops.attention import AttentionMetadata
from ..ops.layout import Layout
from .variants import Attention, Dispatch

FUSED_DIMS = 64, 72, 80, 96, 128, 192, 256
CHUNK = Size(MAX_ROWS + 1, is_chain=True)


def fused_attention(
    q: mx.array, keys: mx.array, values: mx.array, meta: AttentionMetadata
) -> mx.array:
    return mx.fast.scaled_dot_product_attention(
        q,
        keys[:, :, meta.slots],
        values[:, :, meta.slots],
        scale=meta.scale,
        mask="causal",
        window_size=meta.window or -1,
        sinks=meta.sinks,
        force_fused=True,
    )


@dataclass(frozen=True)
class Prefill(Attention):
    """This variant is checked but not timed, since the memory plan counts on it."""

    @classmethod
    def match(
        cls, q: mx.array, keys: mx.array, values: mx.array, meta: AttentionMetadata
    ) -> Dispatch:
        is_plain = not meta.softcap and meta.reach is None
        if not is_plain or q.shape[3] not in FUSED_DIMS or keys.shape != values.shape:
            return None, None
        is_chunk = q.shape[2] > MAX_ROWS and meta.layout.is_causal
        return cls.of(q, keys, meta), CHUNK if is_chunk else None

    def sizes(self) -> list[Size]:
        return []

    def corners(self) -> Iterator[Args]:
        chunk = Layout(Tree.chain(range(CHUNK.rows)))
        yield self._args(chunk, 0, self.window)
        yield self._args(chunk, 70, self.window and 50)
