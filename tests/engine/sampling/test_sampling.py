import mlx.core as mx
import numpy as np
import pytest

from helpers import floats, run
from quickset_engine import RequestError, Sampling
from quickset_engine.models import Segment
from quickset_engine.sampling.sampler import Sampler
from quickset_engine.tree import Tree


def distribution(logits, sampling):
    """The textbook rule, written without the product's code."""
    order = np.argsort(-logits, kind="stable")[: sampling.top_k or None]
    weights = np.exp((logits[order] - logits.max()).astype(np.float64) / sampling.temperature)
    before = np.cumsum(weights) - weights
    keep = (before < sampling.top_p * weights.sum()) & (weights >= sampling.min_p * weights[0])
    keep[0] = True
    result = np.zeros(len(logits))
    result[order] = weights * keep
    return result / result.sum()


def assert_drawn_from(draws, probabilities):
    counts = np.bincount(draws, minlength=len(probabilities))
    assert not counts[probabilities == 0].any()
    expected = probabilities * len(draws)
    bins = np.where(expected >= 5, np.arange(len(expected)), len(expected))  # pool the rare ones
    counts, expected = np.bincount(bins, counts), np.bincount(bins, expected)
    used = expected > 0
    chi_square = ((counts[used] - expected[used]) ** 2 / expected[used]).sum()
    assert chi_square < used.sum() + 5 * np.sqrt(2 * used.sum())


def draw(backend, sampling, logits, positions, choice=0):
    rows = mx.broadcast_to(mx.array(logits), (len(positions), len(logits)))
    return np.array(backend.top(Sampler(sampling, choice).scores(backend, rows, positions), 1)[0])[
        :, 0
    ]


@pytest.mark.parametrize(
    "filters",
    [
        {"temperature": 1.0},
        {"temperature": 0.4},
        {"temperature": 2.0},
        {"temperature": 1.0, "top_k": 5},
        {"temperature": 1.0, "top_k": 10**12},
        {"temperature": 0.8, "top_p": 0.7},
        {"temperature": 1.0, "top_p": 0.0},
        {"temperature": 1.3, "min_p": 0.1},
        {"temperature": 1.5, "top_k": 12, "top_p": 0.8, "min_p": 0.15},
    ],
    ids=str,
)
def test_draws_follow_the_filtered_softmax(backend, filters):
    logits = np.random.default_rng(0).normal(0, 1.5, 53).astype(np.float32)
    sampling = Sampling(seed=3, **filters)
    assert_drawn_from(
        draw(backend, sampling, logits, range(20_000)), distribution(logits, sampling)
    )


def test_speculated_tokens_follow_the_targets_distribution(checkpoint, make_engine):
    """The second token of a reply comes from a tree, often by accepting a guess."""
    engine = make_engine(checkpoint(), drafter=checkpoint(noise=0.3), rows=4)
    model, prompt, filters = engine.model.target, [7, 8, 9], {"temperature": 1.0, "top_k": 4}

    def after(tokens):
        (logits,) = model.forward([Segment(model.new_cache(), Tree.chain(tokens), 1)])
        return distribution(floats(logits)[0], Sampling(**filters))

    first = after(prompt)
    second = sum(first[token] * after([*prompt, int(token)]) for token in first.nonzero()[0])
    draws = [
        run(engine, prompt, sampling=Sampling(seed=s, **filters), max_tokens=3, ignore_eos=True)[0]
        for s in range(800)
    ]
    assert_drawn_from([tokens[1] for tokens in draws], second)


def test_noise_depends_on_seed_choice_position_and_token_alone(backend):
    flat, seeded = np.zeros(500, np.float32), Sampling(temperature=1, seed=3)
    draws = draw(backend, seeded, flat, range(20))
    assert (draw(backend, seeded, flat, [7, 3, 7]) == draws[[7, 3, 7]]).all()
    padded = np.concatenate([flat, np.full(12, -np.inf, np.float32)])
    assert (draw(backend, seeded, padded, range(20)) == draws).all()
    assert (draw(backend, seeded, flat, range(20), choice=1) != draws).any()
    assert (draw(backend, Sampling(temperature=1, seed=4), flat, range(20)) != draws).any()
    unseeded = [draw(backend, Sampling(temperature=1), flat, range(20)) for _ in range(2)]
    assert (unseeded[0] != unseeded[1]).any()


def test_top_k_of_one_is_greedy_even_in_a_tie(backend):
    logits = np.array([0, 3, 1, 3, 3], np.float32)
    for sampling in Sampling(), Sampling(temperature=1, top_k=1), Sampling(temperature=1e-300):
        assert set(draw(backend, sampling, logits, range(50))) == {1}


@pytest.mark.parametrize(
    ("name", "value"),
    [("temperature", -1), ("temperature", np.nan), ("top_p", 1.1), ("min_p", -1), ("seed", 2**63)],
)
def test_values_out_of_range_are_refused(name, value):
    with pytest.raises(RequestError, match=name):
        Sampling(**{name: value})
