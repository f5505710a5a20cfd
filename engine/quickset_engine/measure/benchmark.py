"""One loaded model, decoding in several modes that share nothing else, for `quickset bench`."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from ..engine import Engine
from ..loading.loaded import LoadedModel
from ..request import Request, Timings
from ..sampling.sampler import Sampler
from ..speculation.budget import Budget
from ..speculation.planner import Plan, Planner
from .stepping import logits_after

MODES = "off", "chain", "tree"


@dataclass(frozen=True)
class Reply:
    tokens: list[int]
    timings: Timings


@dataclass(frozen=True)
class Run:
    """Requests that ran together."""

    replies: list[Reply]
    expected_tokens: float  # of all rounds, by the calibrated scores
    peak_bytes: int  # that MLX held


class CountingPlanner(Planner):
    expected_tokens = 0.0

    def learn(self, plan: Plan, emitted: Sequence[list[int]], verify_ms: float | None) -> None:
        for tree, best in zip(plan.trees, plan.best, strict=True):
            self.expected_tokens += 1 + sum(node.score for node in best[: len(tree) - 1])
        super().learn(plan, emitted, verify_ms)


class Benchmark:
    """Each mode has its own budget, started from nothing, and no run sees another's cache."""

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        drafters, counts, costs = model.drafters, model.row_counts, model.measure_costs()
        self.pass_ms = costs.ms  # by row count
        self._planners = {
            mode: CountingPlanner(
                drafters if mode != "off" else [],
                Budget(counts, copy.deepcopy(costs)),
                rows=model.options.rows if mode != "off" else 1,
                chain=mode == "chain",
            )
            for mode in (MODES if drafters else MODES[:1])
        }

    @property
    def modes(self) -> list[str]:
        return list(self._planners)

    def run(self, mode: str, requests: Sequence[Request]) -> Run:
        planner = self._planners[mode]
        planner.expected_tokens = 0.0
        engine = Engine(self._model, planner=planner)
        mx.reset_peak_memory()
        seqs = [engine.submit(request) for request in requests]
        while engine.num_running or engine.num_waiting:
            engine.step()
        if error := next((seq.error for seq in seqs if seq.error), None):
            raise error
        replies = [Reply(seq.reply, seq.timings) for seq in seqs]
        return Run(replies, planner.expected_tokens, mx.get_peak_memory())

    def logit_difference(self, prompt: Sequence[int], reply: Sequence[int]) -> float:
        """The largest difference between one-row passes and tree passes over a reply."""
        plain, ours = (logits_after(self._model, prompt, reply, trees) for trees in (False, True))
        return float(mx.abs(ours - plain).max())

    def margin(self, request: Request, reply: Sequence[int]) -> float:
        """By how much the best next token leads the second after `reply`, noise included."""
        tokens = [*request.prompt, *reply]
        logits = logits_after(self._model, tokens, [], in_trees=False)
        scores = Sampler(request.sampling).scores(self._model.backend, logits, [len(tokens)])
        second, best = mx.sort(scores[0])[-2:]
        return float(best - second)
