"""Launches split-key tree attention: spans of keys side by side, and then their merge."""

from bisect import bisect_right

import mlx.core as mx

from .launch import LANES, ceil_div, launch, padded, simd_groups
from .tables import MAX_NODES, Layout

MAX_ROWS = 64
TILE = 8  # queries per SIMD-group
BLOCK = 16  # keys per step

# The engine's `AttentionMetadata`: layout, past, scale, window, sinks, softcap, reach and dropped.
Metadata = tuple[Layout, int, float, int | None, mx.array | None, float, mx.array | None, int]


def attention_fits(queries: mx.array, keys: mx.array, values: mx.array, layout: Layout) -> bool:
    rows, dim = queries.shape[2:]
    alike = keys.shape == values.shape and keys.dtype == values.dtype in (queries.dtype, mx.int8)
    return alike and dim in range(8, 257, 4) and rows <= MAX_ROWS and layout.nodes <= MAX_NODES


def span_at(position: int) -> int:
    """Spans lie at fixed positions, and grow slowly. attend_span.metal has the same rule."""
    blocks = range(position // BLOCK + 1)
    return bisect_right(blocks, position // BLOCK, key=lambda span: 4 * span + span * span // 4) - 1


def attention(queries: mx.array, keys: mx.array, values: mx.array, meta: Metadata) -> mx.array:
    layout, past, scale, window, sinks, *_, dropped = meta
    _, heads, rows, dim = queries.shape
    if keys.dtype == mx.int8:
        keys, values = keys.view(mx.uint32), values.view(mx.uint32)
    _, kv_heads, capacity, width = keys.shape
    length = dropped + past
    first, end = max(dropped, length + 1 - window) if window else dropped, length + layout.levels
    # The rows, times the heads that share keys, make one list of queries.
    tiles = ceil_div(heads // kv_heads * rows, TILE)
    spans = span_at(end - 1) + 1 - span_at(first)

    sums, peaks, totals = launch(
        "attend_span",
        {
            "T": queries.dtype,
            "S": keys.dtype,
            "DIM": dim,
            "WIDTH": width,
            "GROUP": heads // kv_heads,
            "BLOCK": BLOCK,
        },
        {
            "queries": queries,
            "keys": keys,
            "values": values,
            "paths": layout.paths,
            "rows": rows,
            "levels": layout.levels,
            "capacity": capacity,
            "first": first,
            "dropped": dropped,
            "past": past,
            "first_span": span_at(first),
            "spans": spans,
            "window": min(window or end, end),
            "scale": float(scale),
        },
        {
            "sums": ((heads * rows, spans, dim), mx.float32),
            "peaks": ((heads * rows, spans), mx.float32),
            "totals": ((heads * rows, spans), mx.float32),
        },
        grid=(LANES, tiles, kv_heads * spans),
        threadgroup=simd_groups(tiles, 8),
    )
    (out,) = launch(
        "merge_spans",
        {"T": queries.dtype, "DIM": dim, "SINKS": sinks is not None},
        {
            "sums": sums,
            "peaks": padded(peaks),
            "totals": padded(totals),
            "sinks": sums if sinks is None else padded(sinks),
            "rows": rows,
            "spans": spans,
        },
        {"out": (queries.shape, queries.dtype)},
        grid=(dim, heads * rows, 1),
        threadgroup=(dim, 1, 1),
    )
    return out
