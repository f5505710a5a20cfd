"""Launches top-k and the draw. Spans of the vocabulary rank their own best, which then merge."""

import math

import mlx.core as mx

from .launch import LANES, MIN_SIZE, ceil_div, launch, simd_groups

WIDTH = 32  # scores in a lane's registers
LISTS = 16  # spans that a lane merges
MAX_VOCAB = LANES * WIDTH * LANES * LISTS
MAX_COUNT = 128  # each rank is one more walk through a lane's registers
LIKELY = 32  # of the best tokens, among which a nucleus is looked for first
GROUPS = 8  # SIMD-groups that search a row for a longer one
LOGIT_BITS = {mx.bfloat16: 16, mx.float16: 20, mx.float32: 32}  # that tell two apart, as float32


def top_fits(scores: mx.array, count: int) -> bool:
    vocab = scores.shape[-1]
    is_served = scores.dtype in LOGIT_BITS and LIKELY <= vocab <= MAX_VOCAB
    return is_served and count <= min(vocab, MAX_COUNT)


def top(scores: mx.array, count: int) -> tuple[mx.array, mx.array]:
    return _top(scores, count, 1.0, len(scores))


def perturb(
    logits: mx.array, keys: mx.array, temperature: float, top_k: int, top_p: float, min_p: float
) -> mx.array:
    rows, vocab = logits.shape
    height = max(rows, MIN_SIZE)  # of the tables between kernels: a short one needs its own build
    count = top_k or (LIKELY if top_p < 1 else 1)
    best, probabilities = _top(logits, count, 1 / temperature, height)
    common: dict[str, mx.array | int] = {"logits": logits, "best": best}
    common |= {"vocab": vocab, "count": count}
    last, kept = best, top_k
    if top_p < 1:
        kept = 1
        (last,) = launch(
            "nucleus",
            {"GROUPS": GROUPS, "LOGIT_BITS": LOGIT_BITS[logits.dtype]},
            {
                **common,
                "probabilities": probabilities,
                "closed": int(top_k > 0),
                "top_p": float(top_p),
                "scale": 1 / temperature,
            },
            {"last": ((height,), mx.int32)},
            grid=(LANES * GROUPS, rows, 1),
            threadgroup=(LANES * GROUPS, 1, 1),
        )
    (scores,) = launch(
        "perturb",
        {},
        {
            **common,
            "keys": keys,
            "last": last,
            "kept": kept,
            "temperature": float(temperature),
            "least_gap": temperature * math.log(min_p) if min_p else -math.inf,
        },
        {"scores": (logits.shape, mx.float32)},
        grid=(vocab, rows, 1),
        threadgroup=(256, 1, 1),
    )
    return scores


def _top(scores: mx.array, count: int, scale: float, height: int) -> tuple[mx.array, mx.array]:
    rows, vocab = scores.shape
    spans = MIN_SIZE * ceil_div(vocab, MIN_SIZE * LANES * WIDTH)
    common = {"spans": spans, "count": count, "scale": scale}
    values, ids, totals = launch(
        "top_span",
        {"WIDTH": WIDTH},
        {"scores": scores, "vocab": vocab, **common},
        {
            "values": ((rows, spans, count), mx.float32),
            "ids": ((rows, spans, count), mx.int32),
            "totals": ((rows, spans), mx.float32),
        },
        grid=(LANES, spans, rows),
        threadgroup=simd_groups(spans, 4),
    )
    best, probabilities = launch(
        "merge_tops",
        {"LISTS": LISTS},
        {"values": values, "ids": ids, "totals": totals, **common},
        {"best": ((height, count), mx.int32), "probabilities": ((height, count), mx.float32)},
        grid=(LANES, rows, 1),
        threadgroup=(LANES, 1, 1),
    )
    return best, probabilities
