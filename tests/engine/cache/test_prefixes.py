"""Blocks in memory."""

import gc

import mlx.core as mx
import numpy as np
import pytest

from conversations import OPEN_REPLY, follow_up, message, turn
from quickset_engine.cache.prefix import Prefix
from quickset_engine.cache.prefixes import PrefixStore


def test_conversations_hold_their_opening_once(checkpoint, make_engine):
    engine, opening = make_engine(checkpoint(), rows=4), message(0, 1900)
    turn(engine, opening + message(1, 20) + OPEN_REPLY)
    one = engine.scheduler.prefix_cache.store.nbytes
    gc.collect()
    mx.synchronize()
    before = mx.get_active_memory()
    for seed in range(2, 17):
        seq, _ = turn(engine, opening + message(seed, 8) + OPEN_REPLY, 4)
        assert seq.cached_tokens > len(opening)
    assert engine.stats().parked == 16
    assert engine.scheduler.prefix_cache.store.nbytes < 1.4 * one
    mx.synchronize()
    assert mx.get_active_memory() - before < 0.5 * one


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_only_memory_limits_how_many_are_parked(checkpoint, make_engine, family):
    engine = make_engine(checkpoint(family), drafter="none")
    seqs = [turn(engine, message(seed, 12), 2)[0] for seed in range(50)]
    assert engine.stats().parked == 50
    assert turn(engine, follow_up(seqs[0]))[0].cached_tokens == len(seqs[0].tokens) - 1


def test_a_long_conversation_keeps_few_snapshots(checkpoint, make_engine):
    engine = make_engine(checkpoint("qwen3_5"), drafter="none")
    seq, _ = turn(engine, message(0, 40) + message(1, 20) + OPEN_REPLY)
    for seed in range(12):
        seq, _ = turn(engine, follow_up(seq, seed))
    assert len(engine.scheduler.prefix_cache.store.tiers.snapshots) <= 5
    assert turn(engine, message(0, 40) + message(2, 20))[0].cached_tokens > 40


def test_every_stored_prefix_gives_back_its_own_slots():
    """A slot here holds a hash of the tokens up to it, so one from another branch would show."""
    rng, store, stored = np.random.default_rng(0), PrefixStore(needs_snapshots=False), []

    def hashes(tokens):
        return np.cumsum((tokens + 1) * np.arange(1, len(tokens) + 1)).astype(np.int32)

    for _ in range(120):
        base = stored[rng.integers(len(stored))] if stored else np.empty(0, np.int64)
        tokens = np.r_[
            base[: rng.integers(len(base) + 1)], rng.integers(3, size=rng.integers(1, 400))
        ]
        hit = store.find(prefix := Prefix.of(tokens))
        if hit.length:
            store.use(hit)
            slots = np.array(store.assemble(hit, len(tokens))["k"])[0, 0, :, 0]
            np.testing.assert_array_equal(slots[: hit.length], hashes(tokens)[: hit.length])
        own = mx.array(hashes(tokens))[None, None, :, None]
        cut = store.add_blocks(prefix, lambda start, end, own=own: {"k": own[:, :, start:end]})
        assert sum(block["k"].size for block in cut) == len(tokens) - hit.length
        assert store.find(prefix).length == len(tokens)
        stored.append(tokens)
        if rng.random() < 0.1:
            store.shrink(store.nbytes // 2)
    store.shrink(0)
    assert (store.nbytes, len(store), store.tiers.children, store.tiers.resident) == (0, 0, {}, {})
