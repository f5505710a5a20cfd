"""Many sequences in one engine: batches, prefix reuse and the memory limit."""

import gc
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from conversations import END, OPEN_REPLY, drain, message, turn
from helpers import run
from quickset_engine import Engine, LoadError, Options, Request, RequestError, Sampling
from quickset_engine.loading.loaded import LoadedModel
from quickset_engine.scheduling.memory import LEAST_CHUNK
from quickset_engine.speculation.builder import Guess

KINDS = ["llama", "qwen3_5", "nemotron_h", "gemma3_text"]


@pytest.fixture(scope="module")
def cold(checkpoint, make_engine):
    """The reply of a plain engine that has nothing stored."""
    engines = {}

    def reply(family, request):
        if family not in engines:
            engines[family] = make_engine(checkpoint(family), drafter="none")
        engines[family].scheduler.prefix_cache.shrink(0)
        return [token for update in engines[family].generate(request) for token in update.tokens]

    return reply


@pytest.fixture
def ask(checkpoint, make_engine, cold, family):
    engine = make_engine(checkpoint(family), drafter=checkpoint(family), rows=5, chain=True)
    del engine.planner.drafters[0]  # lookup

    def warm(prompt):
        request = Request(prompt, max_tokens=11, ignore_eos=True)
        seq = engine.submit(request)
        drain(engine)
        assert seq.reply == cold(family, request)
        assert seq.timings.rounds == 2, "the model drafts for itself, so its state must be right"
        return seq

    return warm


@pytest.mark.parametrize("family", KINDS)
def test_a_conversation_goes_on_from_its_last_turn(ask):
    first = ask(message(0) + message(1) + OPEN_REPLY)
    second = ask([*first.tokens, END, 10, *message(2, 9), *OPEN_REPLY])
    assert (first.cached_tokens, second.cached_tokens) == (0, len(first.tokens) - 1)


@pytest.mark.parametrize("family", KINDS)
def test_branches_resume_at_message_boundaries(ask):
    system, history = message(0), message(0) + message(1) + message(2)
    ask(history + message(3) + OPEN_REPLY)
    assert ask(history + message(3) + OPEN_REPLY).cached_tokens > len(history + message(3))
    assert ask(history + message(4) + OPEN_REPLY).cached_tokens > len(history)
    assert ask(system + message(5) + OPEN_REPLY).cached_tokens > len(system)
    assert ask(message(6) + OPEN_REPLY).cached_tokens == 0


@pytest.mark.parametrize("family", KINDS)
def test_a_template_may_drop_the_last_turns_thinking(ask):
    history, opens_thought = message(0) + message(1), [*OPEN_REPLY, 60, 61]
    ask(history + opens_thought)
    answer = [*OPEN_REPLY, 70, 71, END, 10]
    assert ask(history + answer + message(2, 9) + opens_thought).cached_tokens > len(history)


@pytest.mark.parametrize("family", KINDS)
def test_a_branch_inside_a_message_is_marked_once_it_is_seen(ask):
    opening = message(0, 400)[:-2]
    *_, third = (ask([*opening, ending, *range(20), *OPEN_REPLY]) for ending in (1, 2, 3))
    assert third.cached_tokens == len(opening)


@pytest.mark.parametrize("family", KINDS)
def test_simultaneous_requests_read_a_shared_prompt_once(checkpoint, make_engine, cold, family):
    engine = make_engine(checkpoint(family))
    requests = [
        Request(
            message(0, 500) + OPEN_REPLY, sampling=Sampling(temperature=1, seed=s), max_tokens=20
        )
        for s in range(3)
    ]
    seqs = list(map(engine.submit, requests))
    drain(engine)
    assert [seq.reply for seq in seqs] == [cold(family, request) for request in requests]
    assert [seq.cached_tokens > 500 for seq in seqs] == [False, True, True]


def test_a_long_prompt_holds_up_neither_streams_nor_short_prompts(checkpoint, make_engine):
    engine = make_engine(checkpoint(), drafter="none")
    stream = engine.submit(Request([1], max_tokens=500, ignore_eos=True))
    engine.step()
    long, short = (engine.submit(Request(message(n, n), max_tokens=1)) for n in (1900, 20))
    steps = 0
    while not long.finish_reason:
        engine.step()
        steps += 1
        assert short.finish_reason or steps < 3
    assert len(stream.reply) == 1 + steps > 5


def test_one_pass_serves_the_batch_and_rows_go_to_the_best_guesses(checkpoint, make_engine):
    engine, passes = make_engine(checkpoint(), drafter="lookup"), []
    seqs = [engine.submit(Request([i], max_tokens=99, ignore_eos=True)) for i in range(3)]
    while any(seq.is_prefilling for seq in seqs):
        engine.step()

    def guess(asks):
        for (_, (root,)), q in zip(asks, (0.2, 0.9, 0.3), strict=True):
            root.offer("fake", lambda q=q: [Guess(1, q, lambda: [Guess(2, 0.9)])])

    engine.planner.drafters[0].step = guess
    engine.planner.budget.choose_rows = lambda scores, anchors, spent: 6
    forward = engine.model.target.forward
    engine.model.target.forward = lambda s: passes.append([len(x.tree) for x in s]) or forward(s)
    engine.step()
    assert passes == [[1, 3, 2]]


def squeezed(make_engine, model, tokens, **options):
    """An engine whose memory holds the caches of one sequence of so many tokens."""
    memory = make_engine(model, memory=1 << 30, **options).model.memory
    memory._chunk = min(memory._chunk, LEAST_CHUNK)  # as it will be in so little memory
    return make_engine(model, memory=memory.peak(tokens) * 32 // 31, **options)


def test_what_can_never_fit_is_refused(checkpoint, make_engine):
    with pytest.raises(LoadError, match="--memory"):
        make_engine(checkpoint(), memory=1 << 20)
    engine = squeezed(make_engine, checkpoint(), 600, drafter="none")
    assert 500 < engine.info.capacity < 700
    with pytest.raises(RequestError, match="memory"):
        engine.submit(Request(message(0, 700)))
    *_, last = run(engine, message(0, 490), ignore_eos=True)
    assert last.finish_reason == "length"


def test_parked_sequences_go_first_and_then_requests_wait(checkpoint, make_engine):
    engine = squeezed(make_engine, checkpoint(), 1500, drafter="none")
    run(engine, message(0, 900), max_tokens=1)
    assert engine.stats().parked == 1
    seqs = [engine.submit(Request(message(seed, 900), max_tokens=9)) for seed in (1, 2)]
    engine.step()
    assert (engine.stats().parked, engine.num_running, engine.num_waiting) == (0, 1, 1)
    drain(engine)
    assert all(seq.reply for seq in seqs)


def test_a_preempted_reply_is_the_same(checkpoint, make_engine, cold):
    engine = squeezed(make_engine, checkpoint(), 1500, drafter="lookup", rows=8)
    requests = [Request(message(seed, 20), max_tokens=1200, ignore_eos=True) for seed in (1, 2)]
    seqs = list(map(engine.submit, requests))
    drain(engine)
    assert engine.stats().preemptions > 0
    assert [seq.reply for seq in seqs] == [cold("llama", request) for request in requests]


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_growing_conversation_stays_within_the_limit(checkpoint, make_engine, family):
    engine = squeezed(make_engine, checkpoint(family), 2040)
    gc.collect()
    mx.synchronize()
    mx.reset_peak_memory()
    others = mx.get_active_memory() - engine.stats().weights
    history = message(0, 20)
    for seed in range(200):
        history += message(seed, 2)
        history += run(engine, history + OPEN_REPLY, max_tokens=3, ignore_eos=True)[0]
        stats = engine.stats()
        assert stats.parked_caches <= stats.cache_limit
        assert stats.mlx_active - others <= stats.weights + 1.1 * stats.cache_limit
    assert mx.get_peak_memory() - others <= stats.memory_limit


@pytest.mark.parametrize(("seed", "family"), list(enumerate(KINDS)))
def test_random_interleavings(checkpoint, make_engine, cold, seed, family):
    """Submit, cancel, evict, preempt and resume in any order: each reply is still the cold one."""
    rng = np.random.default_rng(seed)
    drafter = checkpoint(family, noise=0.03)
    engine = squeezed(make_engine, checkpoint(family), 2040, drafter=drafter, rows=5, max_batch=3)
    scheduler, memory, seqs = engine.scheduler, engine.model.memory, []
    room = scheduler.limit = 3 * memory.needed(500)
    for _ in range(260):
        action = rng.choice(
            ["submit", "cancel", "evict", "squeeze", "step"], p=np.r_[4, 1, 1, 2, 22] / 30
        )
        if action == "submit":
            earlier = seqs[rng.integers(len(seqs))].tokens[:300] if seqs else []
            kept = earlier if rng.random() < 0.5 else earlier[: rng.integers(len(earlier) + 1)]
            prompt = kept + message(rng.integers(4), rng.integers(1, 90)) + OPEN_REPLY
            sampling = Sampling(temperature=float(rng.choice([0, 0.8])), seed=len(seqs))
            request = Request(prompt, sampling=sampling, max_tokens=int(rng.integers(1, 25)))
            seqs.append(engine.submit(request))
        elif action == "cancel" and seqs:
            engine.cancel(rng.choice(seqs[-4:]))
        elif action == "evict":
            scheduler.prefix_cache.shrink(scheduler.prefix_cache.nbytes // 3)
        else:
            scheduler.limit = 1 if action == "squeeze" else room
            engine.step()
            assert engine.num_running <= 3
            assert scheduler.prefix_cache.nbytes <= room
    scheduler.limit = room
    drain(engine)
    for seq in seqs:
        expected = cold(family, seq.request)
        assert seq.reply == (
            expected[: len(seq.reply)] if seq.finish_reason == "abort" else expected
        )
    assert sum(seq.cached_tokens > 0 for seq in seqs) > 3
    assert scheduler.preemptions > 0


@pytest.mark.parametrize("records", [True, False])
@pytest.mark.parametrize("family", KINDS)
def test_a_chunk_rides_in_the_rounds_pass(checkpoint, home, best_backend, cold, family, records):
    backend = replace(best_backend, traits=replace(best_backend.traits, prefill_records=records))
    engine = Engine(LoadedModel.load(checkpoint(family), Options(home=home, rows=4), backend))
    requests = [
        Request(message(n, n) + OPEN_REPLY, max_tokens=12, ignore_eos=True) for n in (9, 150)
    ]
    seqs = [engine.submit(requests[0])]
    while not seqs[0].reply:
        engine.step()
    seqs.append(engine.submit(requests[1]))
    target, passes = engine.model.target, []
    forward = target.forward
    target.forward = lambda s: passes.append([x.is_prefill for x in s]) or forward(s)
    engine.step()
    assert passes == [[False, True]]
    drain(engine)
    assert [seq.reply for seq in seqs] == [cold(family, request) for request in requests]


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("family", KINDS)
def test_with_8_bit_caches_the_reply_is_that_of_plain_decoding(checkpoint, make_engine, family):
    model, drafter = checkpoint(family), checkpoint(family, noise=0.03)
    plain = make_engine(model, drafter="none", kv_bits=8, max_batch=1)
    engine = make_engine(model, drafter=drafter, rows=7, kv_bits=8)
    prompts = [message(0, 90) + message(n, 30) + OPEN_REPLY for n in (1, 2, 3)]
    seqs = [engine.submit(Request(prompt, max_tokens=20, ignore_eos=True)) for prompt in prompts]
    drain(engine)
    assert any(seq.timings.tokens_per_round > 1 for seq in seqs)
    assert any(seq.cached_tokens for seq in seqs)
    assert [seq.reply for seq in seqs] == [turn(plain, prompt, 20)[0].reply for prompt in prompts]
    wide, narrow = (
        turn(e, prompts[0], 1)[1][0] for e in (make_engine(model, drafter="none"), plain)
    )
    assert 0 < abs(wide.logprob - narrow.logprob) < 0.1
