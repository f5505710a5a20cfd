"""Plain decoding on a GPU keeps the next pass queued, and nothing but the speed shows it."""

import mlx.core as mx
import pytest

from helpers import run
from quickset_engine import Engine, Options, Request, Sampling
from quickset_engine.backends import GPU, Backend
from quickset_engine.loading.loaded import LoadedModel
from quickset_engine.speculation.builder import Guess
from quickset_engine.speculation.planner import STEADY

PROMPT = list(range(40, 60))
SAMPLED = Sampling(temperature=1.5, seed=3, presence_penalty=0.5)


@pytest.fixture
def on_gpu(home):
    def make(model, **options):
        return Engine(LoadedModel.load(model, Options(home=home, **options), Backend(traits=GPU)))

    return make


@pytest.fixture
def plain(make_engine):
    def reply(model, request):
        engine = make_engine(model, drafter="none", kernels="reference")
        return [token for update in engine.generate(request) for token in update.tokens]

    return reply


def watch(engine):
    """Notes each pass: its rows, or "ahead"."""
    events, forward = [], engine.model.target.forward

    def noted(segments):
        rows = sum(len(segment.tree) for segment in segments)
        events.append(rows if segments[0].anchor is None else "ahead")
        return forward(segments)

    engine.model.target.forward = noted
    return events


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma3_text"])
def test_each_pass_is_queued_before_the_last_is_waited_for(
    checkpoint, on_gpu, plain, family, monkeypatch
):
    request = Request(PROMPT, sampling=SAMPLED, max_tokens=12, ignore_eos=True)
    expected = plain(checkpoint(family), request)
    engine = on_gpu(checkpoint(family), drafter="none")
    seq = engine.submit(request)
    engine.step()
    events, evaluate = watch(engine), mx.eval
    monkeypatch.setattr(mx, "eval", lambda *arrays: events.append("wait") or evaluate(*arrays))
    for _ in range(10):
        engine.step()
        assert seq.cache.length + len(seq.pend_path) == len(seq.tokens) - 1
    assert events == [1, *["ahead", "wait"] * 10]
    engine.step()
    assert events.count("ahead") == 10, "none follows the last token"
    assert seq.reply == expected


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_queued_pass_is_dropped_as_others_come_and_go(checkpoint, on_gpu, plain, family):
    model = checkpoint(family)
    engine, seqs = on_gpu(model, drafter="none"), []
    events = watch(engine)
    for step in range(60):
        if step in (0, 5, 6, 20):  # each goes on from the first, which is running or parked
            prompt = [*(seqs[0].tokens if seqs else PROMPT), step]
            request = Request(prompt, sampling=SAMPLED, max_tokens=30 - step, ignore_eos=True)
            seqs.append(engine.submit(request))
        if step == 15:
            engine.cancel(seqs[0])
        engine.step()
    assert events.count("ahead") > 15
    assert seqs[-1].cached_tokens
    for seq in seqs:
        assert seq.reply == plain(model, seq.request)[: len(seq.reply)]


def test_a_stop_ends_the_reply_although_a_pass_is_queued(checkpoint, on_gpu, plain):
    engine = on_gpu(checkpoint(), drafter="none")
    whole = plain(checkpoint(), Request(PROMPT, sampling=SAMPLED, max_tokens=20, ignore_eos=True))
    tokens, *_ = run(engine, PROMPT, sampling=SAMPLED, stop_tokens=[whole[9]], ignore_eos=True)
    assert tokens == whole[: whole.index(whole[9]) + 1]
    request = Request([*PROMPT, *tokens, 7], max_tokens=5, ignore_eos=True)
    assert run(engine, request.prompt, max_tokens=5, ignore_eos=True)[0] == plain(
        checkpoint(), request
    )


def test_speculation_resumes_and_only_lone_passes_are_timed(checkpoint, on_gpu, plain):
    request = Request(PROMPT, max_tokens=60, ignore_eos=True)
    expected = plain(checkpoint(), request)
    engine = on_gpu(checkpoint(), drafter="lookup")
    budget, timed = engine.planner.budget, []
    budget.choose_rows = lambda scores, anchors, spent: anchors + len(scores)
    budget.costs.observe = lambda rows, ms: timed.append(rows)
    seq, events = engine.submit(request), watch(engine)

    def guess(asks):
        ((_, (root,)),) = asks
        root.offer("lookup", lambda: [Guess(expected[len(seq.reply)], 0.9)] * (step >= 20))

    engine.planner.drafters[0].step = guess
    for step in range(25):  # noqa: B007
        engine.step()
    assert events == [20, *[1] * STEADY, *["ahead"] * (20 - STEADY), 2, 2, 2, 2]
    assert timed == [*[1] * (STEADY - 1), 2, 2, 2, 2]
    assert seq.reply == expected[: len(seq.reply)]


def test_a_resting_drafter_is_still_tried_when_it_is_due(checkpoint, on_gpu):
    engine = on_gpu(checkpoint(), drafter=checkpoint(seed=5))
    del engine.planner.drafters[0]  # lookup
    (drafter,), events = engine.planner.drafters, watch(engine)
    engine.planner.budget._pays = lambda *_: False
    step = drafter.step
    drafter.step = lambda asks: events.append("draft") or step(asks)
    run(engine, PROMPT, sampling=SAMPLED, max_tokens=150, ignore_eos=True)
    assert events.count("ahead") > 70
    assert "draft" in events[events.index("ahead") :]
