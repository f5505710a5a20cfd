"""Speculation changes how many rounds a reply takes, and nothing else."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import tiny
from helpers import SMALL, run
from quickset_engine import Engine, Request, Sampling
from quickset_engine.tree import MAX_ROWS

SAMPLINGS = [
    Sampling(),
    Sampling(temperature=1.0, seed=-7),
    Sampling(temperature=0.7, top_k=20, top_p=0.9, min_p=0.02, seed=2**63 - 1),
]
PROMPT = [5, 9, 14, 5, 9, 14, 200, 31, 5, 9] * 3


def replies(engine, tokens=40):
    return [run(engine, PROMPT, sampling=s, max_tokens=tokens, ignore_eos=True) for s in SAMPLINGS]


def assert_same(engine, plain, **fields):
    results = replies(engine, **fields)
    assert [result[:2] for result in results] == [result[:2] for result in plain]
    return [last.timings for *_, last in results]


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_off_chain_tree_and_budget_agree(checkpoint, make_engine, family, kernels):
    model, drafter = checkpoint(family), checkpoint(family, noise=0.04)
    plain = replies(make_engine(model, drafter="none", kernels=kernels), tokens=24)
    assert all(last.timings.tokens_per_round == last.timings.mean_rows == 1 for *_, last in plain)
    for shape in {"rows": 5, "chain": True}, {"rows": 12}, {}:
        engine = make_engine(model, drafter=drafter, kernels=kernels, **shape)
        timings = assert_same(engine, plain, tokens=24)
        if shape:
            assert max(t.tokens_per_round for t in timings) > 1.3


def reshaped(model, rows=None, chain=False):
    """An engine with other trees, on weights that are loaded already."""
    model.options = replace(model.options, rows=rows, chain=chain)
    return Engine(model)


def test_trees_of_every_size_agree(checkpoint, make_engine):
    plain = replies(make_engine(checkpoint(), drafter="none"))
    model = make_engine(checkpoint(), drafter=checkpoint(noise=0.15), rows=1).model
    for rows in range(1, MAX_ROWS + 1):
        engine = reshaped(model, rows=rows)
        for timings in assert_same(engine, plain):
            assert 0.7 * rows <= timings.mean_rows <= rows + 1e-9


def test_a_model_that_drafts_for_itself_is_always_right(checkpoint, make_engine):
    """Equal text cannot show a fault in the drafter's cache or noise. Full acceptance does."""
    engine = make_engine(checkpoint(), drafter=checkpoint(), rows=5, chain=True)
    del engine.planner.drafters[0]  # lookup
    assert [last.timings.rounds for *_, last in replies(engine, tokens=41)] == [8, 8, 8]


def test_the_drafter_takes_the_accepted_path(checkpoint, make_engine):
    """After crooked paths and skipped rounds, it guesses as one that read the text afresh."""
    engine = make_engine(checkpoint(), drafter=checkpoint(noise=0.2), rows=16)
    planner = engine.planner
    lookup, drafter = planner.drafters
    seq = engine.submit(Request(PROMPT, max_tokens=400, ignore_eos=True))
    for step in range(60):
        planner.drafters = [lookup] if 10 <= step < 13 or 20 <= step < 45 else [lookup, drafter]
        engine.step()
    fresh = engine.submit(Request(list(seq.tokens), max_tokens=9))
    planner.drafters = [drafter]
    seq.commit()
    ours, theirs = (
        {node.token: node.evidence for node in planner.propose([s]).drafts[0].root.ranked}
        for s in (seq, fresh)
    )
    assert len(ours) == 4
    assert ours == pytest.approx(theirs, abs=1e-3)


def test_a_reply_is_the_same_in_a_batch(checkpoint, make_engine):
    rng = np.random.default_rng(0)
    requests = [
        Request(
            rng.integers(256, size=rng.integers(1, 450)).tolist(),
            sampling=SAMPLINGS[index % 3],
            max_tokens=int(rng.integers(1, 40)),
        )
        for index in range(9)
    ]
    plain = make_engine(checkpoint(), drafter="none")
    expected = [[t for update in plain.generate(r) for t in update.tokens] for r in requests]
    for rows in 6, None:
        engine = make_engine(checkpoint(), drafter=checkpoint(noise=0.1), rows=rows, max_batch=3)
        seqs = [engine.submit(request) for request in requests]
        while engine.num_running or engine.num_waiting:
            engine.step()
            assert engine.num_running <= 3
        assert [seq.reply for seq in seqs] == expected


def test_a_round_with_lookup_waits_for_the_device_once(checkpoint, make_engine, monkeypatch):
    engine, waits, evaluate = make_engine(checkpoint("qwen3_5"), rows=8), [], mx.eval
    engine.submit(Request(PROMPT, sampling=SAMPLINGS[2], ignore_eos=True))
    engine.step()
    monkeypatch.setattr(mx, "eval", lambda arrays: waits.append(arrays) or evaluate(arrays))
    for _ in range(20):
        engine.step()
    assert len(waits) == 20
    assert all(array.size <= 8 for arrays in waits for array in arrays)


def test_flush_between_rounds_changes_nothing(checkpoint, make_engine):
    engine = make_engine(checkpoint(), drafter=checkpoint(noise=0.1), rows=8)
    expected, *_ = run(engine, PROMPT, max_tokens=40, ignore_eos=True)
    seq = engine.submit(Request(PROMPT, max_tokens=40, ignore_eos=True))
    while not seq.finish_reason:
        engine.step()
        if seq.finish_reason:
            break
        assert seq.pend_path or not seq.timings.rounds
        assert seq.cache.length + len(seq.pend_path) == len(seq.tokens) - 1
        seq.flush()
        assert (seq.pend_path, seq.cache.length) == ([], len(seq.tokens) - 1)
    assert seq.reply == expected


@pytest.mark.cpu_kernels
def test_the_real_model_agrees_with_itself(make_engine):
    plain = make_engine(SMALL, drafter="none")
    question = "Say twice: the quick brown fox jumps over the lazy dog. Then name three colours."
    prompt = plain.tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True
    )

    def texts(engine):
        return [run(engine, prompt, sampling=s, max_tokens=32, ignore_eos=True) for s in SAMPLINGS]

    expected = [tokens for tokens, *_ in texts(plain)]
    model = make_engine(SMALL, drafter=SMALL, rows=1).model
    shapes = [{"rows": rows} for rows in (2, 3, 7, 13, 32)] + [{"rows": 6, "chain": True}, {}]
    for options in [{"drafter": "lookup"}, *({"drafter": SMALL} | shape for shape in shapes)]:
        is_lookup = options.pop("drafter") == "lookup"
        results = texts(
            make_engine(SMALL, drafter="lookup") if is_lookup else reshaped(model, **options)
        )
        assert [tokens for tokens, *_ in results] == expected, options
        if "rows" in options:
            assert all(last.timings.tokens_per_round > 1.5 for *_, last in results)
