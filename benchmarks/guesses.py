"""Where guesses are lost, and what a change to drafting gains, by replaying recorded replies.

    python benchmarks/guesses.py record replies.json PROMPTS [--quantize 4] [--temperature 0.7]
    python benchmarks/guesses.py replay replies.json [--chain]

A recording has the replies, and what passes of the model and of its draft model cost. A replay runs
the real planner and drafters against those, on a clock of its own. So it needs no pass of the
model, and gives the same result on a busy machine. It takes no drafter that reads hidden states.
"""

import argparse
import json
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np

from quickset_engine import Engine, Options, Request, Sampling
from quickset_engine.loading.catalog import DEFAULT_MODEL
from quickset_engine.loading.loaded import LoadedModel
from quickset_engine.models import Model, Segment
from quickset_engine.speculation.budget import Budget, Costs
from quickset_engine.speculation.builder import Draft
from quickset_engine.speculation.planner import Planner
from quickset_engine.tree import Tree
from quickset_server.bench.prompts import read_prompts

TOKENS, LONG = 96, 768
ROWS = 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 64, 192
HOST_MS = 0.25  # for each round, and for each step of a drafter
Table = list[list[float]]  # ms by ROWS, with no history and with LONG tokens of it


def measure(model: Model, loaded: LoadedModel, text: list[int]) -> Table:
    """Time passes over real text, since a mixture's experts depend on it."""
    cache, table = model.new_cache(), []
    for length in 0, LONG:
        while cache.length < length:
            model.forward([Segment(cache, Tree.chain(text[cache.length :][:192]), 0, True)])
            cache.commit(range(192))
            cache.flush()
        times = defaultdict(list)
        for turn in range(5):
            for rows in ROWS if turn < 2 else ROWS[:-3]:
                tree, start = Tree.chain(text[length + 13 * turn :][:rows]), time.perf_counter()
                (logits,) = model.forward([Segment(cache, tree, rows if rows < 192 else 1)])
                mx.eval(loaded.backend.top(logits, 1))
                times[rows].append(1e3 * (time.perf_counter() - start))
                cache.commit([])
        table.append([sorted(ms)[len(ms) // 3] for ms in times.values()])
    return table


def cost(table: Table, rows: int, length: int) -> float:
    short, long = (float(np.interp(rows, ROWS, ms)) for ms in table)
    return short + max(0.0, long - short) * length / LONG


def draft_model(loaded: LoadedModel) -> Any:
    return getattr(loaded.drafters[-1], "_model", None)


def request_for(reply: dict[str, Any], temperature: float) -> Request:
    sampling = Sampling(temperature=temperature, top_p=0.95, seed=1)
    return Request(reply["prompt"], sampling=sampling, max_tokens=TOKENS, logprobs=4)


def record(args: argparse.Namespace) -> None:
    loaded = LoadedModel.load(args.model, Options(quantize=args.quantize, drafter=args.drafter))
    engine, replies = Engine(loaded), []
    for prompt in read_prompts(args.prompts):
        reply = {"kind": prompt.kind, "prompt": prompt.encode(loaded.tokenizer)}
        updates = list(engine.generate(request_for(reply, args.temperature)))
        reply["tokens"] = [token for update in updates for token in update.tokens]
        reply["best"] = [entry.top for update in updates for entry in update.logprobs]
        replies.append(reply)
    text = [token for reply in replies for token in reply["tokens"]] * 9
    costs = {"target": measure(loaded.target, loaded, text)}
    if drafter := draft_model(loaded):
        costs["drafter"] = measure(drafter, loaded, [token % 32000 for token in text])
    setup = {name: vars(args)[name] for name in ("model", "quantize", "drafter", "temperature")}
    args.file.write_text(json.dumps(setup | {"costs": costs, "replies": replies}))


class Replay:
    def __init__(self, recorded: dict[str, Any], loaded: LoadedModel, chain: bool) -> None:
        self._costs, self._temperature = recorded["costs"], recorded["temperature"]
        self.ms: defaultdict[str, float] = defaultdict(float)
        self.counts = Counter[str]()
        self.endings = Counter[str]()
        costs = Costs({rows: cost(self._costs["target"], rows, 0) for rows in ROWS[:-1]})
        self._planner = Planner(loaded.drafters, Budget(loaded.row_counts, costs), None, chain)
        self._engine = Engine(loaded, planner=self._planner)
        if drafter := draft_model(loaded):
            self._forward = type(drafter).forward.__get__(drafter)
            drafter.forward = self._draft

    def speed(self, reply: dict[str, Any]) -> float:
        """Replay one reply, and return its speed as a multiple of plain decoding's."""
        seq, tokens = self._engine.submit(request_for(reply, self._temperature)), reply["tokens"]
        start, planner = self._now(), self._planner
        with mock.patch("time.perf_counter", lambda: self._now() / 1e3):
            planner.catch_up(seq)
            seq.emit(tokens[:1])
            while left := tokens[len(seq.reply) :]:
                plan = planner.propose([seq])
                (tree,), (draft,) = plan.trees, plan.drafts
                emitted = left[: len(tree.follow(left))]
                self.endings[ending(draft, emitted)] += 1
                self.counts.update(rounds=1, rows=len(tree), tokens=len(emitted))
                ms = cost(self._costs["target"], len(tree), len(seq.tokens)) + HOST_MS
                self.ms["verifying"] += ms
                seq.emit(emitted)
                planner.learn(plan, [emitted], ms)
        self._engine.scheduler.waiting.clear()
        plain = cost(self._costs["target"], 1, len(seq.tokens) - len(tokens) // 2) + HOST_MS
        return plain * (len(tokens) - 1) / (self._now() - start)

    def _now(self) -> float:
        return sum(self.ms.values())

    def _draft(self, segments: list[Segment]) -> list[mx.array]:
        (own,) = segments
        ms = cost(self._costs["drafter"], len(own.tree) - own.cache.rows, own.cache.length)
        self.ms["catching up" if own.is_prefill else "drafting"] += ms + HOST_MS
        self.counts["steps"] += not own.is_prefill
        return self._forward(segments)


def ending(draft: Draft, emitted: list[int]) -> str:
    """Say why a round's last token had no row."""
    node = draft.root
    for token in emitted[:-1]:
        node = node.children.get(token, node)
    if emitted[-1] in [child.token for child in draft.children(node)]:
        return "it was guessed, but not worth a row"
    return "the draft model missed it" if "model" in node.asked else "no step looked there"


def replay(recorded: dict[str, Any], loaded: LoadedModel, chain: bool) -> None:
    run, speeds = Replay(recorded, loaded, chain), defaultdict(list)
    for reply in recorded["replies"]:
        if reply["tokens"][1:]:
            speeds[reply["kind"]].append(run.speed(reply))
    every, rounds = [speed for own in speeds.values() for speed in own], run.counts["rounds"]
    print(f"Against plain decoding: {geometric_mean(every):.3f}, at worst {min(every):.2f}")
    print(" ", ", ".join(f"{kind} {geometric_mean(own):.2f}" for kind, own in speeds.items()))
    each = {name: run.counts[name] / rounds for name in ("tokens", "rows", "steps")}
    each |= {f"ms {name}": ms / rounds for name, ms in run.ms.items()}
    print("A round:", ", ".join(f"{value:.2f} {name}" for name, value in each.items()))
    print("Its last token:", "; ".join(f"{n / rounds:.0%} {why}" for why, n in run.endings.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "replay"])
    parser.add_argument("file", type=Path)
    parser.add_argument("prompts", type=Path, nargs="?")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--drafter", default="auto")
    parser.add_argument("--quantize", type=int)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--chain", action="store_true")
    if (args := parser.parse_args()).action == "record":
        record(args)
        return
    recorded = json.loads(args.file.read_text())
    options = Options(quantize=recorded["quantize"], drafter=recorded["drafter"])
    replay(recorded, LoadedModel.load(recorded["model"], options), args.chain)


if __name__ == "__main__":
    main()
