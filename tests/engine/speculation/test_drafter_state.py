"""A trained drafter's state: however a sequence got here, it guesses as if read in one go."""

import numpy as np
import pytest

from drafting import (
    PROMPT,
    STATES,
    TEXT,
    assert_as_fresh,
    guesses,
    start,
)
from helpers import cache_bytes, run
from quickset_engine import Sampling
from quickset_engine.speculation.drafters import MAX_QUEUED
from quickset_engine.tree import MAX_ROWS


@pytest.mark.parametrize("name", STATES)
def test_the_context_survives_chunks_and_skipped_rounds(load, name):
    engine, drafter = load(name)
    engine.model.memory._chunk = 24
    seq = start(engine, TEXT * 3)
    assert_as_fresh(engine, drafter, seq)
    for rounds, drafters in (4, [drafter]), (3, []), (2, [drafter]), (MAX_ROWS + 6, []):
        engine.planner.drafters = drafters
        for _ in range(rounds):
            engine.step()
        engine.planner.drafters = [drafter]
        assert_as_fresh(engine, drafter, seq)


@pytest.mark.parametrize("name", STATES)
def test_a_resumed_sequence_guesses_as_a_cold_one(load, name):
    engine, drafter = load(name)
    assert drafter.is_trimmable == (name == "dspark-deepspec")
    opening = [*TEXT * 3, engine.tokenizer.eos_token_id]
    first = [*opening, *TEXT * 7]
    reply, *_ = run(engine, first, max_tokens=9, ignore_eos=True)
    for prompt, reused in (
        ([*opening, *TEXT[::-1]], len(opening)),  # it parts at a message's end
        ([*first[:-170], 1, 2], len(first) - 170 if drafter.is_trimmable else len(opening)),
        ([*first, *reply[:-1], reply[-1] ^ 1], len(first) + 8),  # it goes on, with another token
    ):
        seq = start(engine, prompt)
        assert seq.cached_tokens >= reused
        assert_as_fresh(engine, drafter, seq)
        engine.cancel(seq)


@pytest.mark.parametrize("name", STATES)
def test_every_branch_of_a_long_conversation_guesses_as_a_cold_one(load, name):
    """Through many snapshots, some of them close together, and windows that slide past them."""
    engine, drafter = load(name)
    rng, history, reused = np.random.default_rng(0), [], 0
    while len(history) < 500:
        history = history[: len(history) - int(rng.choice([0, 0, 2, 30]))]
        history += rng.integers(256, size=rng.choice([3, 9, 140])).tolist()
        history.append(engine.tokenizer.eos_token_id)
        seq = start(engine, [*history, 5])
        assert_as_fresh(engine, drafter, seq)
        engine.cancel(seq)
        reused += seq.cached_tokens
    assert reused > 500


@pytest.mark.parametrize("name", STATES)
def test_a_sequence_guesses_as_before_after_it_is_shared_or_preempted(load, name):
    engine, drafter = load(name)
    seq = start(engine, TEXT)
    engine.step()
    engine.planner.catch_up(seq)
    before = guesses(drafter, seq)[()]
    seq.slots(0, seq.num_computed), seq.snapshot()
    assert guesses(drafter, seq)[()] == pytest.approx(before, abs=1e-4)
    engine.scheduler.prefix_cache.insert(seq, 1 << 30, 0)
    engine.scheduler.prefix_cache._latest = None  # so that it is put together from its blocks
    engine.scheduler.restart(seq)
    engine.step()
    assert seq.num_computed == len(seq.tokens) - 1
    assert guesses(drafter, seq)[()] == pytest.approx(before, abs=1e-4)


@pytest.mark.parametrize("name", STATES)
def test_a_batch_guesses_as_its_members_do_alone(load, name):
    engine, drafter = load(name)
    warm = Sampling(temperature=0.9, seed=1)
    seqs = [start(engine, TEXT[:7]), start(engine, TEXT[9:], sampling=warm), start(engine, PROMPT)]
    for seq in seqs:
        seq.commit()
    plan = engine.planner.propose(seqs)
    for seq, tree in zip(seqs, plan.trees, strict=True):
        assert engine.planner.propose([seq]).trees == [tree]
        assert len(tree) == 8
        assert_as_fresh(engine, drafter, seq)


def test_memory_is_bounded_by_the_window(load):
    engine, drafter = load("dflash2", rows=1)  # so it never drafts, and hidden states queue up
    seq = start(engine, TEXT * 12)
    for _ in range(MAX_QUEUED + 20):
        engine.step()
        assert seq.num_queued <= MAX_QUEUED
    assert cache_bytes(seq.drafting["dflash2"].cache) < cache_bytes(seq.cache) / 4
    assert cache_bytes(seq.drafting["dflash2"].cache) <= drafter.footprint(10**6, 192)
    assert drafter.footprint(10**6, 192) == drafter.footprint(100, 192)


@pytest.mark.parametrize("name", ["dspark-deepspec", "mtp"])
def test_the_footprint_covers_the_state(load, name):
    engine, drafter = load(name)
    seq = start(engine, TEXT * 20)
    engine.step()
    held = cache_bytes(seq.drafting[drafter.name].cache)
    assert 0.4 < held / drafter.footprint(len(seq.tokens), 32) <= 1
