"""Launches split-key tree attention: spans of keys side by side, and then their merge."""

import mlx.core as mx

from .launch import LANES, ceil_div, launch, padded, simd_groups
from .tables import MAX_NODES, Layout, gap_table

MAX_ROWS = 64
TILE = 8  # queries per SIMD-group
BLOCK = 16  # keys per step
MIN_SPAN = 64  # keys
MAX_SPANS = 128
ENOUGH_GROUPS = 1024  # SIMD-groups to fill a GPU. More would only add partial results to merge.

# The engine's `AttentionMetadata`: layout, past, scale, window, sinks, softcap and reach.
Metadata = tuple[Layout, int, float, int | None, mx.array | None, float, mx.array | None]


def attention_fits(queries: mx.array, keys: mx.array, values: mx.array, layout: Layout) -> bool:
    rows, dim = queries.shape[2:]
    alike = keys.shape == values.shape and keys.dtype == values.dtype in (queries.dtype, mx.int8)
    return alike and dim in range(8, 257, 4) and rows <= MAX_ROWS and layout.nodes <= MAX_NODES


def attention(queries: mx.array, keys: mx.array, values: mx.array, meta: Metadata) -> mx.array:
    layout, past, scale, window, sinks, *_ = meta
    _, heads, rows, dim = queries.shape
    if keys.dtype == mx.int8:
        keys, values = keys.view(mx.uint32), values.view(mx.uint32)
    _, kv_heads, capacity, width = keys.shape
    first, end = max(0, past + 1 - window) if window else 0, past + layout.nodes
    # The heads that share keys, times the rows, make one list of queries.
    tiles = ceil_div(heads // kv_heads * rows, TILE)
    # A span's partial results grow with the queries. They stay under half of what it reads.
    shortest = max(MIN_SPAN, 4 * TILE * tiles)
    wanted = min(MAX_SPANS, ceil_div(ENOUGH_GROUPS, kv_heads * tiles))
    span = max(shortest, BLOCK * ceil_div(end - first, BLOCK * wanted))
    spans = ceil_div(end - first, span)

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
            "gaps": gap_table(layout.tree, layout.start, layout.two_way),
            "rows": rows,
            "nodes": layout.nodes,
            "capacity": capacity,
            "first": first,
            "past": past,
            "span": span,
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
