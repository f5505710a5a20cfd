"""The work of a step: a round for the sequences that decode, and a chunk of a prompt."""

import time
from collections.abc import Sequence
from typing import cast

import mlx.core as mx

from .loading.loaded import LoadedModel
from .models import Segment
from .request import Update, ms_since
from .sampling.logprobs import Logprob, measure
from .scheduling.prefill import Chunk
from .scheduling.scheduler import Scheduler
from .seq import Seq
from .speculation.builder import Node
from .speculation.planner import Plan, Planner
from .trace import Row, Trace
from .tree import Tree

Updates = list[tuple[Seq, Update]]


class Rounds:
    def __init__(self, model: LoadedModel, planner: Planner, scheduler: Scheduler) -> None:
        self.model, self.planner, self.scheduler = model, planner, scheduler

    def round(self, seqs: Sequence[Seq], chunk: Chunk | None) -> Updates:
        """Commit the pending path, propose, verify, accept."""
        start = time.perf_counter()
        for seq in seqs:
            if seq.ahead is None:
                seq.commit()
        plan = self.planner.propose(seqs)
        draft_ms = ms_since(start)
        logits = self._verify(plan, chunk)
        ids = self._choose(seqs, plan.trees, logits)
        if queues := self._may_queue_ahead(plan):
            self._queue_ahead(seqs, ids)
        elif self.model.backend.traits.queues_ahead and not (chunk or plan.is_queued):
            mx.async_eval(ids)
            self.planner.draft_ahead(plan, ids)
        choices = _wait_for(ids)
        verify_ms = ms_since(start) - draft_ms

        updates = []
        members = zip(seqs, plan.trees, plan.best, choices, logits, strict=True)
        for seq, tree, best, chosen, rows in members:
            path = tree.accept(chosen)
            tokens, pieces = seq.emit([chosen[row] for row in path])
            del path[len(tokens) :]  # the end of the reply cuts it
            seq.pend_path = [] if queues else path
            seq.timings.add_round(len(tree), len(tokens), draft_ms, verify_ms)
            logprobs = self._logprobs(seq, rows, path, tokens)
            trace = _trace(tree, best, path) if seq.request.trace else None
            updates.append((seq, seq.report(tokens, pieces, logprobs, len(tree), trace)))
        # Where two passes overlap or a chunk rides along, the wait is not the time of the trees.
        pass_ms = None if plan.is_queued or queues or chunk else verify_ms
        self.planner.learn(plan, [update.tokens for _, update in updates], pass_ms)
        return updates

    def _verify(self, plan: Plan, chunk: Chunk | None) -> list[mx.array]:
        """The logits of each tree's rows, which the device has begun on."""
        queued = [seq.ahead for seq in plan.seqs if seq.ahead is not None]
        for seq in plan.seqs:
            if seq.ahead is not None and len(queued) < len(plan.seqs):
                seq.commit()  # the batch has changed
            seq.ahead = None
        if len(queued) == len(plan.seqs):  # a chunk then has a pass of its own
            return queued
        members = zip(plan.seqs, plan.trees, strict=True)
        segments = [Segment(seq.cache, tree, len(tree), shift=seq.shift) for seq, tree in members]
        logits = self.model.target.forward([*segments, chunk.segment] if chunk else segments)
        mx.async_eval(logits)  # a grammar's masks are made meanwhile
        if chunk:
            chunk.logits = logits.pop()
        return logits

    def _may_queue_ahead(self, plan: Plan) -> bool:
        return (
            self.model.backend.traits.queues_ahead
            and not self.model.target.no_trees  # a stock cache cannot take a row back
            and len(plan.seqs) == len(self.scheduler.running)  # or a prompt would wait behind it
            and all(s.output.remaining > 1 and s.request.logprobs is None for s in plan.seqs)
            and self.planner.stays_plain(plan)
        )

    def _queue_ahead(self, seqs: Sequence[Seq], ids: Sequence[mx.array]) -> None:
        """Start the next round's pass, on tokens that the device has yet to choose."""
        mx.async_eval(ids)
        segments = []
        for seq, anchor in zip(seqs, ids, strict=True):
            seq.cache.commit([0])  # a lone root is always accepted
            segments.append(Segment(seq.cache, Tree.chain([0]), 1, anchor=anchor, shift=seq.shift))
        for seq, logits in zip(seqs, self.model.target.forward(segments), strict=True):
            seq.ahead = logits
        mx.async_eval([seq.ahead for seq in seqs])

    def prefill(self, chunk: Chunk) -> Updates:
        """The last chunk gives a token."""
        seq, logits = chunk.seq, chunk.logits
        if logits is None:
            (logits,) = self.model.target.forward([chunk.segment])
        chunk.accept(self.model.backend, logits)
        if chunk.is_last:
            anchor = Tree.chain(seq.tokens[-1:])
            (choice,) = _wait_for(self._choose([seq], [anchor], [logits[-1:]]))
        self.planner.catch_up(seq)
        self.scheduler.end_chunk(seq)
        chunk.clock()
        updates = chunk.progress()
        if chunk.is_last:
            tokens, pieces = seq.emit(choice)
            logprobs = self._logprobs(seq, logits, [len(logits) - 1], tokens)
            trace = Trace() if seq.request.trace else None
            updates.append(seq.report(tokens, pieces, logprobs, trace=trace))
        return [(seq, update) for update in updates]

    def _choose(
        self, seqs: Sequence[Seq], trees: Sequence[Tree], logits: Sequence[mx.array]
    ) -> list[mx.array]:
        """The target's choice of next token at each row, as [rows, 1]."""
        choices = []
        for seq, tree, rows in zip(seqs, trees, logits, strict=True):
            positions = [len(seq.tokens) + depth for depth in tree.depths]
            paths = tree.paths if seq.sampler.needs_paths else ()
            scores = seq.sampler.scores(self.model.backend, rows, positions, paths)
            choices.append(self.model.backend.top(scores, 1)[0])
        return choices

    def _logprobs(
        self, seq: Seq, logits: mx.array, rows: list[int], tokens: list[int]
    ) -> list[Logprob]:
        if seq.request.logprobs is None:
            return []
        return measure(self.model.backend, logits[mx.array(rows)], tokens, seq.request.logprobs)


def _wait_for(choices: list[mx.array]) -> list[list[int]]:
    mx.eval(choices)
    return [[token for (token,) in cast(list[list[int]], ids.tolist())] for ids in choices]


def _trace(tree: Tree, best: Sequence[Node], path: Sequence[int]) -> Trace:
    """A tree is its root, as many of the best nodes as it has room for, and then padding."""
    notes = [(1.0, ()), *((node.score, node.sources) for node in best)]
    notes += [(0.0, ())] * (len(tree) - len(notes))
    edges = zip(tree.tokens, tree.parents, strict=True)
    return Trace([Row(*edge, *notes[row]) for row, edge in enumerate(edges)], tuple(path))
