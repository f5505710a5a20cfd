import json
import logging
import time

import numpy as np
import pytest

from helpers import run
from quickset_engine import Engine, Options, Sampling
from quickset_engine.backends import GPU, Traits
from quickset_engine.speculation.budget import Budget, BudgetFile, Costs, measure_costs
from quickset_engine.speculation.budget.calibration import Curve, logit, sigmoid
from quickset_engine.speculation.budget.rule import expected_tokens, merits

ANY = range(1, 65)
SCORES = [0.85**depth for depth in range(1, 32)]


def true_ms(rows):
    return 100 + 1.5 * rows + 8 * max(0, rows - 12)


def new_budget(cost=true_ms, counts=ANY, traits=Traits):
    return Budget(counts, Costs(measure_costs(cost, traits.timed_rows)))


def play(budget, rounds, cost, seed=0, scores=SCORES):
    """Rounds on a simulated machine with 4% of noise. Returns the rows chosen."""
    rng, chosen = np.random.default_rng(seed), []
    for _ in range(rounds):
        chosen.append(rows := budget.choose_rows(scores, 1))
        tokens = 1 + sum(scores[: rows - 1])
        budget.record(rows, cost(rows) * rng.lognormal(0, 0.04), {}, tokens)
    return chosen


def efficiency(chosen, cost):
    """Tokens per ms, as a share of what the best fixed count gets."""
    gains = expected_tokens(SCORES, 1, ANY)
    best = max(gain / cost(rows) for rows, gain in gains.items())
    return sum(gains[rows] for rows in chosen) / sum(map(cost, chosen)) / best


def test_the_worked_example():
    gains, costs = {2: 1.5, 4: 2.5, 8: 2.8}, {2: 4, 4: 6, 8: 10}
    at_first, later = merits(gains, costs, rate=None), merits(gains, costs, rate=0.3)
    assert list(at_first.values()) == pytest.approx([0.375, 0.417, 0.28], abs=1e-3)
    assert list(later.values()) == pytest.approx([0.3, 0.7, -0.2])
    assert max(at_first, key=at_first.get) == max(later, key=later.get) == 4


def test_the_budget_changes_rule_once_it_has_a_rate():
    budget = Budget((1, 2, 4, 8), Costs({1: 3.9, 2: 4, 4: 6, 8: 10}))
    scores = [0.5, 0.5, 0.5, 0.075, 0.075, 0.075, 0.075]
    assert (budget.rate, budget.choose_rows(scores, 1)) == (None, 4)
    budget.record(4, 6, {}, tokens=6)
    assert budget.rate == pytest.approx(1)
    assert budget.choose_rows(scores, 1) == 2  # time is worth more now


def test_gain_is_the_anchors_plus_the_best_nodes():
    assert expected_tokens([0.5, 0.25], 1, ANY) == {1: 1, 2: 1.5, 3: 1.75}
    assert expected_tokens([0.5, 0.25], 3, (1, 8, 16)) == {3: 3, 8: 3.75}


def tiled(few, tiles):
    """Costs of the first few counts, and then of each tile up to its last row."""
    return lambda rows: (
        few[rows - 1] if rows <= len(few) else tiles[min(filter(rows.__le__, tiles))]
    )


# In the shape of published timings of MLX's quantised matmul, on an M4 Pro and an M5 Ultra.
M4_PRO = tiled([12, 11.9, 13.6], {8: 19.2, 16: 32.4, 32: 62, 64: 120})
M5_ULTRA = tiled([14, 18, 26, 16], {8: 19, 16: 30, 32: 58, 64: 112})


@pytest.mark.parametrize(
    ("cost", "scores", "best"),
    [
        (M4_PRO, [0.1], 2),
        (M4_PRO, [0.5, 0.3, 0.05, 0.02], 3),
        (M4_PRO, [0.8**depth for depth in range(1, 32)], 8),
        (M4_PRO, [0.97**depth for depth in range(1, 18)], 16),
        (M5_ULTRA, [0.03], 1),
        (M5_ULTRA, [0.6, 0.4], 4),  # a blind row makes the pass cheaper
        (M5_ULTRA, [0.5, 0.3, 0.2, 0.02, 0.01], 4),
        (M5_ULTRA, SCORES, 8),
    ],
)
def test_any_count_that_pays_is_chosen_on_an_uneven_curve(cost, scores, best):
    def rate(chosen):
        return sum(1 + sum(scores[: rows - 1]) for rows in chosen) / sum(map(cost, chosen))

    assert max(ANY, key=lambda rows: rate([rows])) == best
    chosen = play(new_budget(cost, traits=GPU), 300, cost, scores=scores)
    assert chosen[0] == best
    assert rate(chosen) > 0.97 * rate([best])


def test_a_round_that_could_not_be_timed_leaves_the_costs_alone():
    budget = new_budget()
    before = budget.costs.ms
    budget.record(1, None, {}, 1)
    assert budget.costs.ms == before
    assert budget.rate == pytest.approx(1 / before[1])


def test_one_row_is_chosen_where_rows_are_dear_or_guesses_poor():
    assert new_budget(lambda rows: 100 * rows).choose_rows(SCORES, 1) == 1
    assert new_budget().choose_rows([0.005] * 9, 1) == 1
    assert new_budget(counts=(1, 8)).choose_rows([], 1) == 1


def test_cost_need_not_rise_with_rows():
    budget = Budget(ANY, Costs({1: 14, 2: 18, 3: 26, 4: 16, 8: 40}))
    assert budget.choose_rows([0.5, 0.3, 0.02, 0.01], 1) == 4


def test_an_outlier_hardly_moves_the_costs():
    budget = new_budget()
    play(budget, 50, true_ms)
    before = budget.costs.ms[12]
    budget.record(12, 50 * true_ms(12), {}, 5)
    assert budget.costs.ms[12] < 1.05 * before


def test_the_budget_recovers_from_a_burst_of_slow_rounds():
    budget = new_budget()
    assert efficiency(play(budget, 100, true_ms), true_ms) > 0.97
    during = play(budget, 60, lambda rows: 4 * true_ms(rows), seed=1)
    assert budget.costs.ms[12] > 3 * true_ms(12)
    assert efficiency(during, true_ms) > 0.93
    after = play(budget, 60, true_ms, seed=2)
    assert efficiency(after[20:], true_ms) > 0.97
    assert budget.costs.ms[12] == pytest.approx(true_ms(12), rel=0.1)


def test_stale_counts_are_measured_again():
    """The first measure_costs ran while something made all larger trees look dear."""
    budget = new_budget(lambda rows: true_ms(rows) * (1 if rows <= 2 else 3))
    chosen = play(budget, 600, true_ms)
    assert chosen[0] == 2
    assert efficiency(chosen[-100:], true_ms) > 0.95


def drafting_rounds(budget, rounds, gives):
    used = []
    for index in range(rounds):
        if budget.should_start("model", [], [1.0], 1):
            used.append(index)
            budget.ledgers["model"].add_yield([gives])
            budget.record(2, true_ms(2), {"model": [15.0]}, 1 + gives)
        else:
            budget.record(1, true_ms(1), {}, 1)
    return used


def test_a_useless_drafter_is_tried_at_growing_intervals_and_can_come_back():
    budget = new_budget()
    gaps = np.diff(drafting_rounds(budget, 500, gives=0.01))
    assert len(gaps) < 12
    assert list(gaps) == sorted(gaps)
    assert gaps[-1] > 100
    assert drafting_rounds(budget, 200, gives=0.8)[-50:] == list(range(150, 200))


def test_a_drafter_stops_when_a_step_would_not_pay():
    budget = new_budget()
    drafting_rounds(budget, 20, gives=0.8)
    assert budget.should_continue("model", [0.9], [0.9], 1)
    assert not budget.should_continue("model", [0.9, 0.1], [0.1], 1)


def test_a_skipped_drafter_does_no_work(checkpoint, make_engine, monkeypatch):
    """On a simulated machine, whose clock only the models' passes move."""
    engine = make_engine(checkpoint(), drafter=checkpoint(seed=5))
    engine.planner.budget = new_budget(counts=engine.planner.budget.counts)

    def clocked(model, cost):
        forward, times = model.forward, []
        model.forward = lambda s: times.append(cost(len(s[0].tree))) or forward(s)
        return times

    passes = clocked(engine.planner.drafters[1]._model, lambda rows: true_ms(rows) / 2)
    verifies = clocked(engine.model.target, true_ms)
    monkeypatch.setattr(time, "perf_counter", lambda: (sum(passes) + sum(verifies)) / 1e3)
    sampling = Sampling(temperature=0.5, seed=1)
    *_, last = run(engine, [1, 2, 3], sampling=sampling, max_tokens=400, ignore_eos=True)
    assert 0 < len(passes) < last.timings.rounds / 4
    assert engine.planner.budget.calibrations["sampled"].curves
    assert not engine.planner.budget.calibrations["greedy"].curves


@pytest.mark.parametrize(("a", "b"), [(-1.0, 0.6), (0.8, 1.4), (-4.0, 0.1)])
def test_calibration_recovers_a_known_curve(a, b):
    rng, curve = np.random.default_rng(0), Curve()
    assert curve.predict(logit(0.3)) == pytest.approx(0.3)
    for x in map(logit, rng.beta(0.6, 0.6, 6000)):
        curve.observe(x, rng.random() < sigmoid(a + b * x))
    for x in map(logit, (0.05, 0.3, 0.5, 0.7, 0.95)):
        assert curve.predict(x) == pytest.approx(sigmoid(a + b * x), abs=0.05)


def test_calibration_survives_labels_that_never_vary():
    curve = Curve()
    for _ in range(50_000):
        curve.observe(logit(1.0), True)
    for _ in range(200):
        curve.observe(logit(1.0), False)
    assert curve.predict(logit(1.0)) < 0.2


@pytest.fixture
def saved(tmp_path):
    budget, file = new_budget(), BudgetFile(tmp_path, {"model": "m"})
    drafting_rounds(budget, 20, gives=0.8)
    budget.calibrations["greedy"].curve(("model",), False, 2).observe(1.0, False)
    file.save(budget)
    return budget, file


def test_the_file_restores_the_budget(saved, tmp_path):
    budget, file = saved
    loaded = file.load(ANY)
    assert loaded.costs.ms == pytest.approx(budget.costs.ms)
    assert loaded.calibrations["greedy"].curves == budget.calibrations["greedy"].curves
    assert loaded.ledgers == budget.ledgers
    assert BudgetFile(tmp_path, {"model": "other"}).load(ANY) is None


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b"\xff\x00",
        b"[]",
        {"format": 2},
        {"setup": {"model": "other"}},
        {"verify_ms": [1.0]},
        {"verify_ms": [0.0] * 64},
        {"verify_ms": [float("nan")] * 64},
        {"curves": {"greedy": {"model 1": [1, 2]}}},
    ],
    ids=lambda damage: str(damage)[:24],
)
def test_a_damaged_or_foreign_file_is_ignored_with_a_log_line(saved, damage, caplog):
    _, file = saved
    if isinstance(damage, dict):
        damage = json.dumps(json.loads(file.path.read_text()) | damage).encode()
    file.path.write_bytes(damage)
    assert file.load(ANY) is None
    assert "Ignoring the budget file" in caplog.text


def test_a_second_start_measures_nothing(checkpoint, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    for drafter, measures in ("lookup", True), ("lookup", False), (checkpoint(), True):
        caplog.clear()
        Engine(checkpoint(), Options(home=tmp_path, kernels="reference", drafter=drafter)).save()
        assert ("Measuring" in caplog.text) == measures
