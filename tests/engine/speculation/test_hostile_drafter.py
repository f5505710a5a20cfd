"""Nothing that a drafter offers or raises reaches a reply, its status or its neighbours."""

import itertools
import json
import math
import random

import pytest

import tiny
from helpers import SMALL, run
from quickset_engine import Request, Sampling
from quickset_engine.speculation.builder import Guess

COSTLY = {"type": "string", "pattern": "^([a-z ]{1,20}){1,100}$"}
NULL_OR_COSTLY = "start: %json " + json.dumps({"anyOf": [{"type": "null"}, COSTLY]})
NO_TOKENS = [-1, -300, tiny.VOCAB, 2**40]
SCORES = [0.99, 0.9, 0.5, 0.0, 1.0, -3.0, 7.0, math.nan, math.inf, -math.inf]


class State:
    """It reads hidden states, so that dropping it changes what a pass collects."""

    def __init__(self, drafter):
        self.aux_layers, self.queued, self._drafter = [drafter.breadth % 2], [], drafter

    def slots(self, start, end):
        self._drafter.may_fail("slots")
        return {}

    def snapshot(self):
        self._drafter.may_fail("snapshot")
        return {}

    def restore(self, length, tensors):
        self._drafter.may_fail("restore")

    def reserve(self, tokens):
        self._drafter.may_fail("reserve")


class Hostile:
    """It knows the right replies, so that its good guesses lead on to bad ones."""

    is_free, is_trimmable = False, True

    def __init__(self, name, breadth, rng, replies, failed):
        self.name, self.breadth = name, breadth
        self._rng, self._replies, self._failed = rng, replies, failed

    def may_fail(self, where, chance=0.1):
        if self._rng.random() < chance:
            self._failed.add(where)
            raise self._rng.choice([MemoryError, IndexError, StopIteration])(where)

    def new_state(self):
        self.may_fail("new_state")
        return State(self)

    def catch_up(self, seq):
        self.may_fail("catch_up", 0.02)
        seq.drafting[self.name].queued.clear()

    def step(self, asks):
        for seq, nodes in asks:
            for node in nodes:
                self.may_fail("step", 0.02)
                if self._rng.random() < 0.9:
                    ahead = self._replies[id(seq.request)][len(seq.reply) + node.depth :]
                    node.offer(self.name, self._offer(ahead))

    def _offer(self, ahead):
        def guesses():
            rng = self._rng
            self.may_fail("offer", 0.003)
            for token in [*ahead[:1] * 2, rng.choice(NO_TOKENS), rng.randrange(tiny.VOCAB)]:
                yield Guess(token, rng.choice(SCORES), self._offer(ahead[1:]))
            if rng.random() < 0.003:
                yield rng.choice([None, Guess(1.5, 0.9), Guess(1, None), Guess(1, 0.9, "more")])
            if rng.random() < 0.02:
                yield from (Guess(token, 0.5) for token in itertools.count())

        return guesses


def outcomes(engine, requests):
    seqs = [engine.submit(request) for request in requests]
    while engine.num_running or engine.num_waiting:
        engine.step()
    return [(seq.reply, seq.finish_reason) for seq in seqs], seqs


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_hostile_drafter_changes_no_reply(checkpoint, make_engine, family, caplog):
    plain = make_engine(checkpoint(family), drafter="none")
    larks = [None, None, NULL_OR_COSTLY, "start: /[a-f]{9}-[0-9]+/", 'start: "ab" /[xy]/ "cd"']
    grammars = [lark and plain.vocabulary.grammar(lark) for lark in larks]
    system = [*range(30, 42), *plain.tokenizer.eos_token_ids]
    failed, gained = set(), 0
    places = {"new_state", "catch_up", "step", "offer", "slots", "restore", "reserve"}
    for seed, rows in enumerate([None, 3, 12, 32] * 5):
        if seed >= 4 and failed >= places:  # the budget goes by time, so the draws vary
            break
        rng = random.Random(seed)
        requests = [
            Request(
                system + rng.choices(range(256), k=rng.randrange(1, 30)),
                sampling=Sampling(temperature=index % 2, seed=index, presence_penalty=index % 3),
                grammar=grammars[index % 5],
                max_tokens=16,
            )
            for index in range(10)
        ]
        expected, _ = outcomes(plain, requests)
        replies = {id(r): reply for r, (reply, _) in zip(requests, expected, strict=True)}
        engine = make_engine(checkpoint(family), rows=rows, max_batch=3)
        engine.planner.drafters = [Hostile(f"wide{n}", n, rng, replies, failed) for n in (0, 3)]
        actual, seqs = outcomes(engine, requests)
        assert actual == expected
        gained += sum(seq.timings.tokens_per_round > 1.2 for seq in seqs)
    assert gained > 5
    assert failed >= places
    assert "goes on without the wide3 drafter" in caplog.text


def test_a_drafter_that_cannot_take_a_snapshot_is_dropped(checkpoint, make_engine, monkeypatch):
    engine = make_engine(checkpoint("qwen3_5"), drafter="lookup")
    prompt = [*range(30, 42), *engine.tokenizer.eos_token_ids, *range(20)]
    expected = run(make_engine(checkpoint("qwen3_5"), drafter="none"), prompt, max_tokens=9)[0]
    seq = engine.submit(Request(prompt, max_tokens=9))
    monkeypatch.setattr(seq.drafting["lookup"], "snapshot", lambda: 1 / 0)
    while not seq.finish_reason:
        engine.step()
    assert (seq.reply, seq.drafting) == (expected, {})
    heir = engine.submit(Request(prompt, max_tokens=9))
    engine.step()
    assert heir.cached_tokens
    assert "lookup" in heir.drafting


@pytest.mark.cpu_kernels
def test_a_costly_guess_does_not_wear_out_the_grammar(make_engine):
    engine = make_engine(SMALL, drafter="lookup", rows=16)
    encode = engine.tokenizer.encode
    guess = encode('"the quick brown fox jumps over the lazy dog again and again"')
    grammar = engine.vocabulary.grammar(NULL_OR_COSTLY.replace("start:", 'start: "="'))
    fields = {"grammar": grammar, "prediction": encode("=") + guess, "max_tokens": 20}
    sampling = Sampling(logit_bias={encode("=")[0]: 100, encode("null")[0]: 100})
    _, text, last = run(engine, encode("x"), sampling=sampling, **fields)
    assert (text, last.finish_reason) == ("=null", "stop")

    worn = grammar.new_guide()  # a reply that does outgrow the limits harms no other choice
    for token in fields["prediction"]:
        worn.allowed(())
        worn.advance([token])
    assert worn.error
    assert run(engine, encode("x"), sampling=sampling, **fields)[1] == "=null"
