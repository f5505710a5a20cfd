"""The reference ops that span the vocabulary, in plain MLX."""

import math

import mlx.core as mx

BLOCK = 64  # scores that compete as one, by their best, before any are sorted


def perturb(
    logits: mx.array, keys: mx.array, temperature: float, top_k: int, top_p: float, min_p: float
) -> mx.array:
    """Return scores whose argmax is a draw from the filtered softmax(logits / temperature).

    The filters apply in the order top_k, top_p, min_p. Among equal logits the lower id ranks first.
    """
    vocab, least_gap = logits.shape[-1], temperature * math.log(min_p) if min_p else -math.inf
    # As arrays, or each value would be compiled in. The last keeps a chance clear of 0 and 1.
    numbers = map(mx.array, (float(temperature), least_gap, 2.0**-31 - 2.0**-55))
    if not top_k and top_p >= 1:
        ids, peak = mx.arange(vocab, dtype=mx.uint32), logits.max(axis=-1, keepdims=True)
        scores: mx.array = _noisy(logits, peak, ids, keys[:, :1], keys[:, 1:], *numbers)
        return scores
    ids = _best(logits, top_k or vocab)
    ranked = mx.take_along_axis(logits, ids, -1).astype(mx.float32)
    scores = _noisy(ranked, ranked[:, :1], ids, keys[:, :1], keys[:, 1:], *numbers)
    if top_p < 1:
        shares = mx.softmax((ranked - ranked[:, :1]) / temperature, axis=-1)
        last = (mx.cumsum(shares, axis=-1) < top_p).sum(axis=-1, keepdims=True)
        scores = mx.where(mx.arange(ids.shape[-1]) <= last, scores, -math.inf)
    return mx.put_along_axis(mx.full(logits.shape, -math.inf), ids, scores, -1)


def top(scores: mx.array, count: int) -> tuple[mx.array, mx.array]:
    """Return the ids of each row's `count` best scores, best first, and their probabilities."""
    ids = _best(scores, count)
    scores = scores.astype(mx.float32)
    total = mx.logsumexp(scores, axis=-1, keepdims=True)
    return ids.astype(mx.int32), mx.exp(mx.take_along_axis(scores, ids, -1) - total)


def _best(scores: mx.array, count: int) -> mx.array:
    """The best `count` lie in the `count` best blocks, so only those are sorted. Ties go by id."""
    rows, vocab = scores.shape
    if count == 1:
        return mx.argmax(scores, axis=-1, keepdims=True)
    if 2 * count * BLOCK > vocab:
        return mx.argsort(-scores, axis=-1)[:, :count]
    if vocab % BLOCK:
        scores = mx.pad(scores, [(0, 0), (0, -vocab % BLOCK)], constant_values=-math.inf)
    peaks = scores.reshape(rows, -1, BLOCK).max(axis=-1)
    blocks = mx.sort(mx.argsort(-peaks, axis=-1)[:, :count], axis=-1)
    ids = (blocks[..., None] * BLOCK + mx.arange(BLOCK, dtype=mx.uint32)).reshape(rows, -1)
    order = mx.argsort(-mx.take_along_axis(scores, ids, -1), axis=-1)
    return mx.take_along_axis(ids, order[:, :count], -1)


@mx.compile
def _noisy(
    logits: mx.array,
    peak: mx.array,
    ids: mx.array,
    key: mx.array,
    other_key: mx.array,
    temperature: mx.array,
    least_gap: mx.array,
    unit: mx.array,
) -> mx.array:
    """Gumbel noise is a function of a row's two key words and the token's id, and nothing else."""
    gaps = logits.astype(mx.float32) - peak.astype(mx.float32)
    bits = _mix(_mix(ids ^ key) + other_key)
    chance = ((bits >> 1).astype(mx.float32) + 0.5) * unit
    return mx.where(gaps >= least_gap, gaps - temperature * mx.log(-mx.log1p(-chance)), -math.inf)


def _mix(h: mx.array) -> mx.array:
    """Scramble the bits, with MurmurHash3's 32-bit finaliser."""
    h = (h ^ (h >> 16)) * mx.array(0x85EBCA6B, mx.uint32)
    h = (h ^ (h >> 13)) * mx.array(0xC2B2AE35, mx.uint32)
    return h ^ (h >> 16)
