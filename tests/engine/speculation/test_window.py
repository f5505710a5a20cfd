"""A draft model reads the opening and the recent text, and only after the first token."""

import numpy as np
import pytest

from drafting import guesses
from quickset_engine import Request
from quickset_engine.speculation.budget.ledger import LONGEST_REST

PROMPT = np.random.default_rng(0).integers(256, size=700).tolist()


@pytest.fixture
def engine(make_engine, checkpoint):
    """Its draft model has a context of 320, and so a window of 192."""
    drafter = checkpoint(noise=0.1, max_position_embeddings=320)
    return make_engine(checkpoint(), drafter=drafter, rows=8)


def test_the_first_token_does_not_wait_for_the_draft_model(engine):
    seq = engine.submit(Request(PROMPT, max_tokens=9, ignore_eos=True))
    while not seq.reply:
        engine.step()
    assert seq.drafting["model"].cache.length == 0
    read = list(seq.tokens)
    engine.step()
    assert seq.drafting["model"].tokens == read[:16] + read[-80:]


def test_a_window_never_outgrows_the_draft_models_context(engine):
    drafter, lengths = engine.planner.drafters[1], []
    seq = engine.submit(Request(PROMPT[:150], max_tokens=400, ignore_eos=True))
    while len(seq.reply) < 250:
        engine.step()
        window = seq.drafting["model"]
        lengths.append(window.cache.length + len(window.tree))
        held = sum(array.nbytes for layer in window.cache.layers for array in layer.arrays)
        assert held <= drafter.footprint(len(seq.tokens), 64)
    assert max(lengths) < 220 and (np.diff(lengths) < -50).sum() >= 2
    assert drafter.footprint(10**6, 1024) == drafter.footprint(1000, 1024)

    ours, window = guesses(drafter, seq)[()], seq.drafting["model"]
    assert window.tokens[:16] == PROMPT[:16] and window.tokens[-80:] == seq.tokens[-80:]
    seq.drafting["model"] = fresh = drafter.new_state()
    fresh.tokens, fresh.num_read = list(window.tokens), window.num_read
    assert ours == pytest.approx(guesses(drafter, seq)[()], abs=1e-3)


def test_a_new_reply_tries_a_resting_drafter_again(make_engine, checkpoint):
    engine = make_engine(checkpoint(), drafter=checkpoint(noise=0.1))
    ledger = engine.planner.budget.ledgers["model"]
    ledger.steps, ledger.yields, ledger.skipped, ledger.rest = [1.0] * 3, [0.0], 9, LONGEST_REST
    seq = engine.submit(Request(PROMPT[:20], max_tokens=40, ignore_eos=True))
    while not seq.timings.rounds:
        engine.step()
    assert seq.drafting["model"].num_read == 21
