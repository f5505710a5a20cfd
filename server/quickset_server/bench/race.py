"""Gives each prompt to every entrant in turn, so that a change of load hits them all alike."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from quickset_engine.api import Benchmark, Engine, Sampling, Stock

from .prompts import BenchError, Prompt, filler
from .runners import Local, Remote, Rival, Runner, Task

WARM_UP = Prompt("warm-up", ({"role": "user", "content": "List the days of the week."},))
AUDITED_TOKENS = 31
RIVAL = "mlx-lm"


@dataclass(frozen=True)
class Rules:
    tokens: int
    temperature: float
    context_length: int
    concurrency: int
    repeats: int


class Race:
    def __init__(self, engine: Engine, rules: Rules, remotes: Sequence[Remote]) -> None:
        if not engine.tokenizer.has_chat_template:
            raise BenchError(f"{engine.info.name} has no chat template")
        self._engine = engine
        self._rules = rules
        self._benchmark = benchmark = Benchmark(engine.model)
        self._locals = [Local(mode, benchmark) for mode in benchmark.modes]
        has_rival = engine.model.backend.traits.stock_is_fast
        rivals = [Rival(RIVAL, Stock(engine.model))] if has_rival else []
        self.runners: list[Runner] = [*self._locals, *rivals, *remotes]

    def run(self, prompts: Sequence[Prompt]) -> None:
        rules = self._rules
        # Each run is full, and a prompt that comes again begins differently, for others' caches.
        count = len(prompts) * rules.repeats
        tasks = [
            self._task(prompts[index % len(prompts)], index, again=index >= len(prompts))
            for index in range(count + -count % rules.concurrency)
        ]
        with tqdm(desc="Racing", total=len(tasks) * len(self.runners), unit="reply") as progress:
            short = Task(WARM_UP, self._encode(WARM_UP), tasks[0].sampling, min(rules.tokens, 24))
            for runner in self.runners:
                runner.warm_up(short)
            for run, start in enumerate(range(0, len(tasks), rules.concurrency)):
                turn = run % len(self.runners)  # nobody always goes first
                for runner in self.runners[turn:] + self.runners[:turn]:
                    runner.run(tasks[start : start + rules.concurrency])
                    progress.update(rules.concurrency)

    def hardware(self) -> dict[str, Any]:
        """What this machine made of the passes and the kernels."""
        backend = self._engine.model.backend
        kernels: defaultdict[str, list[bool]] = defaultdict(list)
        for tuning in backend.autotuner.done.values():
            kernels[tuning.op] += [timing.pays for timing in tuning.timings.values()]
        return {
            "pass_ms": {
                rows: self._benchmark.pass_ms[rows] for rows in (1, *backend.traits.timed_rows)
            },
            "races_won": {op: [sum(wins), len(wins)] for op, wins in kernels.items() if wins},
            "fallbacks": backend.fallbacks,
        }

    def audit(self) -> dict[str, Any]:
        """Whether speculation changed any reply, and if so by how narrow a margin."""
        plain, *others = self._locals
        divergences = []
        for runner in others:
            for index, (ours, theirs) in enumerate(zip(runner.results, plain.results, strict=True)):
                pairs = enumerate(zip(ours.tokens, theirs.tokens, strict=True))
                if (position := next((i for i, (a, b) in pairs if a != b), None)) is not None:
                    margin = self._benchmark.margin(ours.task.request(), ours.tokens[:position])
                    where = {"mode": runner.name, "prompt": index, "position": position}
                    divergences.append(where | {"margin": margin})
        result = min(plain.results, key=lambda result: len(result.task.tokens))
        reply = result.tokens[:AUDITED_TOKENS]
        difference = self._benchmark.logit_difference(result.task.tokens, reply) if others else None
        return {
            "tokens_equal": not divergences,
            "largest_logit_difference": difference,
            "divergences": divergences,
        }

    def _task(self, prompt: Prompt, index: int, again: bool) -> Task:
        rules = self._rules

        def padded(lines: int) -> Prompt:
            return prompt.preceded_by(filler(max(lines, again), seed=index))

        lines = bisect.bisect_left(
            range(rules.context_length // 4),
            rules.context_length,
            key=lambda lines: len(self._encode(padded(lines))),
        )
        tokens = self._encode(prompt := padded(lines))
        if len(tokens) + rules.tokens > self._engine.info.capacity:
            raise BenchError(
                f"prompt {index + 1} has {len(tokens)} tokens, and with {rules.tokens} more"
                f" does not fit the context of {self._engine.info.capacity}"
            )
        return Task(
            prompt, tokens, Sampling(temperature=rules.temperature, seed=index), rules.tokens
        )

    def _encode(self, prompt: Prompt) -> list[int]:
        return prompt.encode(self._engine.tokenizer)
