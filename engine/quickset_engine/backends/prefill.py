"""A prefill chunk's attention through MLX's fused kernel, which never holds the scores.

Left to itself, MLX fuses the larger head sizes only for very long chunks. The scores of an unfused
chunk grow with the history, so chunks would have to shrink as a prompt goes on.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..tree import MAX_ROWS, Tree
from .layout import Layout
from .variants import Args, Attention, Dispatch, Size

FUSED_DIMS = 64, 72, 80, 96, 128, 192, 256
CHUNK = Size(MAX_ROWS + 1, is_chain=True)


def fused_attention(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    layout: Layout,
    past: int,
    scale: float,
    window: int | None,
    sinks: mx.array | None,
    *_unused: object,
) -> mx.array:
    slots = slice(max(0, past + 1 - window) if window else 0, past + layout.nodes)
    return mx.fast.scaled_dot_product_attention(
        queries,
        keys[:, :, slots],
        values[:, :, slots],
        scale=scale,
        mask="causal",
        window_size=window or -1,
        sinks=sinks,
        force_fused=True,
    )


@dataclass(frozen=True)
class Prefill(Attention):
    """It is checked, but not raced: the memory plan counts on it."""

    @classmethod
    def match(cls, *args: Any) -> Dispatch:
        queries, keys, values, layout, _, _, window, sinks, *extras = args
        _, heads, rows, dim = queries.shape
        is_plain = not any(isinstance(extra, mx.array) or extra for extra in extras)
        if not is_plain or dim not in FUSED_DIMS or keys.shape != values.shape:
            return None, None
        sink_type = None if sinks is None else sinks.dtype
        variant = cls(heads, keys.shape[1], dim, queries.dtype, window, sink_type)
        return variant, CHUNK if rows > MAX_ROWS and layout.is_causal else None

    def sizes(self) -> list[Size]:
        return []

    def corners(self) -> Iterator[Args]:
        chunk = Layout(Tree.chain(range(CHUNK.rows)))
        yield self._args(chunk, 0, self.window)
        yield self._args(chunk, 70, self.window and 50)
