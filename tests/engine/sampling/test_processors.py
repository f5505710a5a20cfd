"""Penalties, grammars, logprobs and predictions, in the engine."""

import json
import logging

import mlx.core as mx
import numpy as np
import pytest
from llguidance import LLParserLimits

import tiny
from helpers import Script, floats, random_tree, run, spell
from quickset_engine import Request, RequestError, Sampling
from quickset_engine.checkpoints import open_checkpoint
from quickset_engine.models import Segment
from quickset_engine.sampling import grammar
from quickset_engine.sampling.prediction import Prediction
from quickset_engine.sampling.sampler import Sampler
from quickset_engine.sampling.settings import recommended
from quickset_engine.speculation.budget.calibration import Calibration
from quickset_engine.speculation.builder import Draft, Guess
from quickset_engine.tree import Tree

EOS = "<|im_end|>"
LIST = 'start: %json {"type": "array", "items": {"enum": ["red", "ok", 12, [true]]}, "maxItems": 5}'


@pytest.fixture(scope="module")
def engine(checkpoint, make_engine):
    return make_engine(checkpoint(), drafter="lookup", rows=16)


@pytest.mark.parametrize("window", [None, 0, 2, 5, 99])
def test_each_row_is_penalised_for_its_own_path(best_backend, window):
    rng, prompt, reply = np.random.default_rng(0), [1, 2, 2, 30], [3, 3, 2]
    tree, logits = random_tree(rng, 12, vocab=6), rng.standard_normal((12, 10), np.float32)
    penalties = {"presence_penalty": 0.3, "frequency_penalty": 0.7, "repetition_penalty": 1.5}
    penalties["repetition_window"] = window
    sampler = Sampler(Sampling(logit_bias={4: -2, 9: 5}, **penalties), prompt=prompt)
    sampler.advance(reply)
    scores = floats(sampler.scores(best_backend, mx.array(logits), tree.depths, tree.paths))
    for row in range(12):
        written = reply + [tree.tokens[r] for r in tree.path(row)[1:]]
        for token, logit in enumerate(logits[row]):
            if token in (prompt + written)[::-1][:window]:
                logit = logit / 1.5 if logit > 0 else logit * 1.5
            logit += {4: -2, 9: 5}.get(token, 0) - 0.3 * (token in written)
            assert scores[row, token] == pytest.approx(logit - 0.7 * written.count(token), abs=1e-5)


def test_walking_a_tree_gives_the_masks_of_a_fresh_start(engine):
    compiled, rng = engine.vocabulary.grammar(LIST), np.random.default_rng(0)
    for _ in range(10):
        guide, reply = compiled.new_guide(), ()
        while not set(reply) & engine.tokenizer.eos_token_ids:
            paths = [()]
            for _ in range(10):
                parent = paths[rng.integers(len(paths))]
                allowed = guide.allowed(parent)
                assert (allowed == compiled.new_guide().allowed(reply + parent)).all()
                guide.allowed((*parent, int(allowed.argmin()), 0))  # a forbidden branch
                paths.append((*parent, int(rng.choice(np.flatnonzero(allowed)))))
            guide.advance(paths[-1])
            reply += paths[-1]
        assert not guide.error
        json.loads(engine.tokenizer.decode(reply, skip_special_tokens=True))


def test_forbidden_guesses_are_dropped_and_forced_tokens_added(engine):
    a, b, c, x, y = spell(engine.tokenizer, "abcxy")
    guide = engine.vocabulary.grammar('start: ("a" | "b") "xy" /[0-9]/').new_guide()
    draft = Draft(0, Calibration(), 9, guide=guide)
    draft.root.offer("model", lambda: [Guess(c, 0.6), Guess(b, 0.3), Guess(a, 0.001)])
    nodes = draft.best(8, floor=0.01)
    assert [node.path for node in nodes] == [(b,), (b, x), (b, x, y)]
    assert [node.score for node in nodes] == pytest.approx([0.3] * 3)


def test_forced_text_takes_few_rounds(engine):
    text = "abcdefghijklmnopqrstuvwxyz012345"
    _, written, last = run(engine, [1], grammar=engine.vocabulary.grammar(f'start: "{text}"'))
    assert (written, last.finish_reason, last.timings.rounds) == (text, "stop", 2)


def test_a_grammar_that_fails_ends_only_its_own_request(engine, monkeypatch):
    monkeypatch.setattr(
        grammar, "LIMITS", LLParserLimits(max_lexer_states=30, verbose_errors=False)
    )
    failing = engine.vocabulary.grammar("start: /[ab]{500}/")
    bad, good = (
        engine.submit(Request([1], grammar=g, max_tokens=99, ignore_eos=not g))
        for g in (failing, None)
    )
    while engine.num_running or engine.num_waiting:
        engine.step()
    assert (bad.finish_reason, good.finish_reason) == ("error", "length")
    assert isinstance(bad.error, RequestError)


def test_logprobs_are_the_models_own(engine):
    prompt = np.random.default_rng(0).integers(4, size=150).tolist()
    sampling = Sampling(temperature=0.5, seed=0, logit_bias={1: 9, 2: 9}, presence_penalty=1)
    fields = {"sampling": sampling, "max_tokens": 30, "ignore_eos": True, "logprobs": 3}
    run(engine, prompt, **fields)  # a stored prefix has no logits, so it must not be used
    updates = list(engine.generate(Request(prompt, prompt_logprobs=True, **fields)))
    entries = [entry for u in updates for entry in (*u.prompt_logprobs, *u.logprobs)]
    tokens = prompt + [token for update in updates for token in update.tokens]
    assert [entry.token for entry in entries] == tokens[1:]
    assert updates[-1].timings.tokens_per_round > 1.2

    segment = Segment(
        engine.model.target.new_cache(), Tree.chain(tokens), len(tokens), is_prefill=True
    )
    (logits,) = engine.model.target.forward([segment])
    table = floats(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
    for entry, row in zip(entries, table, strict=False):
        assert entry.logprob == pytest.approx(row[entry.token], abs=1e-3)
        assert [value for _, value in entry.top] == pytest.approx(np.sort(row)[:-4:-1], abs=1e-3)


def test_choices_differ_and_share_one_prefill(engine):
    prompt, sampling = [7, 8, 9] * 100, Sampling(temperature=1, seed=0)
    seqs = [
        engine.submit(Request(prompt, sampling=sampling, choice=c, max_tokens=9)) for c in range(3)
    ]
    while engine.num_running or engine.num_waiting:
        engine.step()
    assert [seq.cached_tokens for seq in seqs] == [0, 299, 299]
    assert len({tuple(seq.reply) for seq in seqs}) == 3


def test_a_prediction_finds_its_place_after_each_kind_of_edit():
    line = [90, 91, 92, 93, 94, 95]
    old = [*range(10), *line, *range(10, 20), *line, *range(20, 40)]
    prediction = Prediction(old)
    for tokens, following in [
        ([0, 1, 2], 3),
        ([77, 4], 5),  # replaced
        ([5, 6, 7, 8, 77, 78, 9], 90),  # inserted
        ([*line, *range(10, 16), 77, *line], 20),  # deleted, up to a line that occurs twice
        (range(20, 30), 30),
    ]:
        prediction.advance(tokens)
        assert old[prediction.place] == following
    assert prediction.accepted == len(old) - 1 - 4 - 10


def test_a_prediction_is_drafted(checkpoint, make_engine):
    engine = make_engine(checkpoint(), drafter="lookup", rows=16)
    old = np.random.default_rng(0).integers(94, size=200).tolist()
    script = Script(engine, oracle=False)
    script.tokens = [*old[:50], 200, 201, *old[50:120], *old[130:], *spell(engine.tokenizer, EOS)]
    tokens, _, last = run(engine, [1], prediction=old)
    assert (tokens, last.predicted_tokens) == (script.tokens, 190)
    assert last.timings.tokens_per_round > 9 > 2 > run(engine, [1])[2].timings.tokens_per_round
    with pytest.raises(RequestError, match="prediction"):
        run(engine, [1], prediction=[tiny.VOCAB])


@pytest.mark.parametrize(
    ("config", "expected", "warns"),
    [
        (
            '{"temperature": 0.6, "top_k": 20, "top_p": null}',
            {"temperature": 0.6, "top_k": 20},
            False,
        ),
        ('{"do_sample": false, "temperature": 0.6}', {}, False),
        ('{"top_p": 7}', {"temperature": 1}, True),
        ("[", {"temperature": 1}, True),
    ],
)
def test_the_models_own_sampling(tmp_path, caplog, config, expected, warns):
    caplog.set_level(logging.WARNING)
    (tmp_path / "generation_config.json").write_text(config)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    stated = open_checkpoint(str(tmp_path), config_only=True).generation_config
    assert (recommended(stated), bool(caplog.records)) == (Sampling(**expected), warns)
