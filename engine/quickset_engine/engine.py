"""The engine: loads a model, and advances its sequences one step at a time."""

import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import cast

import mlx.core as mx

from . import machine
from .budget import Budget, BudgetFile, Costs, survey
from .drafters import load_drafters
from .errors import LoadError
from .models import Checkpoint, Segment, load_model
from .ops import load_ops, on_cpu
from .options import Options
from .planner import Planner
from .request import ModelInfo, Request, Update, ms_since
from .seq import Seq
from .stopping import Writer
from .tree import Tree

log = logging.getLogger(__name__)


class Engine:
    """Synchronous, and bound to the thread that creates it, as all MLX work is."""

    def __init__(self, model: str, options: Options | None = None) -> None:
        self.options = options = options or Options()
        checkpoint = Checkpoint(model)
        if (context := options.context or checkpoint.context) > checkpoint.context:
            raise LoadError(f"the context of {model} is {checkpoint.context}, not {context}")
        machine.bound_buffer_cache()
        self.tokenizer = checkpoint.tokenizer
        self._ops = ops = load_ops(options.kernels, options.home)
        drafter, drafters = load_drafters(options.drafter, checkpoint, ops)
        self._target = load_model(checkpoint, ops)
        self.info = ModelInfo(model, drafter, context, checkpoint.vocab, ops.backend, ops.fallbacks)

        rows = options.rows if drafters else 1
        self._budget_file = None if rows else self._open_budget_file(checkpoint)
        self._planner = Planner(drafters, self._load_budget(), rows, options.chain)
        self._waiting: deque[Seq] = deque()
        self._running: list[Seq] = []

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @property
    def num_running(self) -> int:
        return len(self._running)

    def generate(self, request: Request) -> Iterator[Update]:
        """One reply from start to finish, for callers that have no other sequence under way."""
        seq = self.submit(request)
        try:
            while not seq.finish_reason:
                yield from (update for owner, update in self.step() if owner is seq)
        finally:
            self.cancel(seq)

    def submit(self, request: Request) -> Seq:
        self.info.admit(request)
        room = self.info.context - len(request.prompt)
        writer = Writer(
            partial(self.tokenizer.decode, skip_special_tokens=True),
            eos=() if request.ignore_eos else self.tokenizer.eos_token_ids,
            stops=request.stop,
            max_tokens=min(request.max_tokens or room, room),
        )
        self._waiting.append(seq := Seq(request, self._target.new_cache(), writer))
        return seq

    def cancel(self, seq: Seq) -> None:
        seq.writer.finish_reason = seq.finish_reason or "abort"
        for queue in self._waiting, self._running:
            if seq in queue:
                queue.remove(seq)

    def step(self) -> list[tuple[Seq, Update]]:
        """A round for all sequences that are decoding, or else a chunk of a prompt."""
        while self._waiting and len(self._running) < self.options.max_batch:
            self._running.append(seq := self._waiting.popleft())
            seq.timings.queue_ms = ms_since(seq.request.arrival)
        updates = []
        if decoding := [seq for seq in self._running if not seq.is_prefilling]:
            updates += self._round(decoding)
        if reading := next((seq for seq in self._running if seq.is_prefilling), None):
            updates += self._prefill(reading)
        self._running = [seq for seq in self._running if not seq.finish_reason]
        return updates

    def save(self) -> None:
        """Keep what the budget has learned for the next start."""
        if self._budget_file:
            self._budget_file.save(self._planner.budget)

    def _round(self, seqs: Sequence[Seq]) -> list[tuple[Seq, Update]]:
        """Commit the pending path, propose, verify, accept."""
        start = time.perf_counter()
        for seq in seqs:
            seq.commit()
        plan = self._planner.propose(seqs)
        draft_ms = ms_since(start)
        segments = [Segment(s.cache, t, len(t)) for s, t in zip(seqs, plan.trees, strict=True)]
        choices = self._choose(seqs, segments)
        verify_ms = ms_since(start) - draft_ms

        updates = []
        for seq, tree, chosen in zip(seqs, plan.trees, choices, strict=True):
            path = tree.accept(chosen)
            tokens, text = seq.emit([chosen[row] for row in path])
            seq.pend_path = path[: len(tokens)]  # the end of the reply cuts the path
            seq.timings.add_round(len(tree), len(tokens), draft_ms, verify_ms)
            updates.append((seq, seq.report(tokens, text, len(tree))))
        self._planner.learn(plan, [update.tokens for _, update in updates], verify_ms)
        return updates

    def _prefill(self, seq: Seq) -> list[tuple[Seq, Update]]:
        """Read a chunk of the prompt: a chain that is accepted whole. The last gives a token."""
        start = time.perf_counter()
        seq.commit()
        chunk = Tree.chain(seq.tokens[seq.num_read : seq.num_read + machine.prefill_chunk()])
        seq.pend_path = list(range(len(chunk)))
        tokens: list[int] = []
        if seq.is_prefilling:
            self._target.forward([Segment(seq.cache, chunk, outputs=0)])
            seq.flush()
        else:
            tokens, text = seq.emit(*self._choose([seq], [Segment(seq.cache, chunk, outputs=1)]))
        if seq.writer.remaining > 1 and not seq.finish_reason:
            self._planner.read_prompt(seq)
        seq.timings.prefill_ms += ms_since(start)
        if not tokens:
            return []
        seq.timings.ttft_ms = ms_since(seq.request.arrival)
        return [(seq, seq.report(tokens, text))]

    def _choose(self, seqs: Sequence[Seq], segments: Sequence[Segment]) -> list[list[int]]:
        """One pass of the target, and its choice of next token at each row that has logits."""
        choices = []
        for seq, segment, logits in zip(
            seqs, segments, self._target.forward(segments), strict=True
        ):
            depths = segment.tree.depths[-segment.outputs :]
            positions = [seq.cache.length + depth + 1 for depth in depths]
            choices.append(self._ops.top(seq.sampler.scores(self._ops, logits, positions), 1)[0])
        mx.eval(choices)
        return [[token for (token,) in cast(list[list[int]], ids.tolist())] for ids in choices]

    def _open_budget_file(self, checkpoint: Checkpoint) -> BudgetFile:
        setup = {
            "model": str(checkpoint.folder.resolve()),
            "weights": f"{checkpoint.weight_bytes} bytes, {checkpoint.config.get('quantization')}",
            "drafter": self.info.drafter + (" as a chain" if self.options.chain else ""),
            "kernels": " without ".join([self.info.kernels, *self.info.fallbacks]),
            "machine": machine.describe(),
            "versions": machine.versions(),
        }
        return BudgetFile(self.options.home / "budgets", setup)

    def _load_budget(self) -> Budget:
        counts = machine.row_counts(on_cpu(), experts=False)
        if not self._budget_file:
            return Budget(counts, Costs({1: 1.0}))  # only its calibration is used
        if budget := self._budget_file.load(counts):
            return budget
        log.info("Measuring what each size of tree costs on this machine")
        return Budget(counts, Costs(survey(self._time_pass, counts)))

    def _time_pass(self, rows: int) -> float:
        tree = Tree(tuple(range(rows)), tuple((row - 1) // 2 for row in range(rows)))
        start = time.perf_counter()
        (logits,) = self._target.forward([Segment(self._target.new_cache(), tree, rows)])
        mx.eval(self._ops.top(logits, 1)[0])
        return ms_since(start)
