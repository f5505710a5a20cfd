"""The engine's own host work per round: scheduler, drafts, budget, masks, acceptance and text.

The model is replaced by one that builds its pass and its mask, but computes nothing. Waits for the
device are left out. Usage: python benchmarks/host_cost.py
"""

import statistics
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np

from quickset_engine import Engine, Options, Request
from quickset_engine.models import Segment
from quickset_engine.models.passes import Pass
from quickset_engine.speculation.budget import Budget, Costs
from quickset_engine.speculation.builder import Guess, Offer
from quickset_engine.speculation.drafters.lookup import LookupDrafter
from quickset_engine.speculation.planner import Planner

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for its tokenizer
VOCAB = 64


class Lattice(LookupDrafter):
    """Offers as a block drafter does: 15 depths of 8 candidates, the first often right."""

    name, is_free = "lattice", False

    def catch_up(self, seq: Any) -> None:
        pass

    def step(self, asks: Sequence[Any]) -> None:
        def offer(depth: int) -> Offer:
            more = offer(depth + 1) if depth < 15 else None
            return lambda: [Guess(20 + rank, 0.7 * 0.3**rank, more) for rank in range(8)]

        for _, (root,) in asks:
            root.offer(self.name, offer(1))


def round_ms(engine: Engine, context: int, drafters: list[Any]) -> tuple[float, float]:
    rng = np.random.default_rng(0)
    ranks = np.minimum(rng.geometric(0.7, size=(997, 32)) - 1, 30)
    tables = [mx.array(np.eye(VOCAB, dtype=np.float32)[20 + row]) for row in ranks]
    turns = iter(tables * 9)

    def forward(segments: Sequence[Segment]) -> list[mx.array]:
        current = Pass(segments, engine.model.backend)
        current.layouts[0].mask(segments[0].cache.length, None)
        current.caches[0].layers = []
        current.caches[0].hold(len(segments[0].tree))
        return [next(turns)[: segments[0].outputs]]

    waited, evaluate = [0.0], mx.eval

    def timed_eval(*arrays: Any) -> None:
        start = time.perf_counter()
        evaluate(*arrays)
        waited[0] += time.perf_counter() - start

    budget = Budget((1, 8), Costs({1: 20.0, 8: 21.0}))
    budget.costs.observe = lambda rows, ms, real=budget.costs.observe: real(rows, 21.0)
    budget.ledgers["lattice"].add_cost = lambda _, real=budget.ledgers["lattice"].add_cost: real(
        0.1
    )
    engine = Engine(engine.model, planner=Planner(drafters, budget, None, False))
    prompt = rng.integers(20, VOCAB, size=context).tolist()
    seq, times = engine.submit(Request(prompt, max_tokens=4000, ignore_eos=True)), []
    with (
        mock.patch.object(engine.model.target, "forward", forward),
        mock.patch("mlx.core.eval", timed_eval),
    ):
        while seq.is_prefilling:
            engine.step()
        for _ in range(500):
            waited[0], start = 0.0, time.perf_counter()
            engine.step()
            times.append(time.perf_counter() - start - waited[0])
    return statistics.median(times) * 1e3, seq.timings.mean_rows


def main() -> None:
    with mock.patch("quickset_engine.checkpoints.Checkpoint.context", 40_000):
        engine = Engine(MODEL, Options(drafter="none"))
    for drafters in [LookupDrafter()], [LookupDrafter(), Lattice()]:
        for context, target in (128, 0.5), (32_768, 1.0):
            ms, rows = round_ms(engine, context, drafters)
            names = " + ".join(drafter.name for drafter in drafters)
            print(f"{names}, {context} tokens, {rows:.1f} rows: {ms:.2f} ms (target {target})")


if __name__ == "__main__":
    main()
