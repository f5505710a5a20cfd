"""The engine: advances its sequences one step at a time."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import mlx.core as mx

from .loaded import LoadedModel
from .logprobs import Logprob, measure
from .models import Segment
from .options import Options
from .request import Request, Stats, Update, ms_since
from .sampling.limits import Limit, MinTokens, ThoughtLimit
from .sampling.output import OutputProcessor, decoder
from .scheduling.scheduler import Scheduler
from .seq import Seq
from .speculation.planner import Plan, Planner
from .trace import Trace
from .tree import MAX_ROWS, Tree

log = logging.getLogger(__name__)

Updates = list[tuple[Seq, Update]]


class Engine:
    """Synchronous, and bound to the thread that creates it, as all MLX work is."""

    def __init__(
        self,
        model: str | LoadedModel,
        options: Options | None = None,
        *,
        planner: Planner | None = None,
    ) -> None:
        """A model that is loaded already brings its own options."""
        if not isinstance(model, LoadedModel):
            model = LoadedModel(model, options or Options())
        elif options:
            raise TypeError("a loaded model has its options already")
        self.model = model
        self.options, self.info = model.options, model.info
        self.tokenizer, self.vocabulary = model.tokenizer, model.vocabulary
        self.planner = planner or model.new_planner()
        self.scheduler = Scheduler(
            self.options.max_batch, model.memory, self.planner.catch_up, model.boundaries
        )

    @property
    def num_waiting(self) -> int:
        return len(self.scheduler.waiting)

    @property
    def num_running(self) -> int:
        return len(self.scheduler.running)

    def stats(self) -> Stats:
        scheduler, memory = self.scheduler, self.model.memory
        return Stats(
            memory_limit=memory.limit,
            weights=memory.weights,
            cache_limit=memory.for_caches,
            running_caches=sum(memory.needed(len(seq.tokens)) for seq in scheduler.running),
            parked_caches=scheduler.prefixes.nbytes,
            mlx_active=mx.get_active_memory(),
            mlx_cached=mx.get_cache_memory(),
            mlx_peak=mx.get_peak_memory(),
            parked=len(scheduler.prefixes),
            preemptions=scheduler.preemptions,
        )

    def generate(self, request: Request) -> Iterator[Update]:
        """One reply from start to finish, for callers that have no other sequence under way."""
        seq = self.submit(request)
        try:
            while not seq.finish_reason:
                updates = self.step()
                if seq.error:
                    raise seq.error
                yield from (update for owner, update in updates if owner is seq)
        finally:
            self.cancel(seq)

    def submit(self, request: Request) -> Seq:
        self.info.admit(request)
        room = self.info.capacity - len(request.prompt)
        ends = {*request.stop_tokens, *(() if request.ignore_eos else self.tokenizer.eos_token_ids)}
        output = OutputProcessor(
            decoder(self.tokenizer, self.model.special.difference(request.markers)),
            eos=ends,
            stops=request.stop,
            max_tokens=min(request.max_tokens or room, room),
            context=request.prompt[-4:] if request.continues else (),
            min_tokens=request.min_tokens,
        )
        limits: list[Limit] = [MinTokens(request.min_tokens, ends)] if request.min_tokens else []
        if request.thought:
            limits.append(ThoughtLimit(request.thought, self.tokenizer, self.vocabulary))
        seq = Seq(request, output, self.model.target.new_cache(), self.info.vocab, limits)
        for drafter in self.planner.drafters:
            seq.add_drafter(drafter.name, drafter.new_state)
        self.scheduler.waiting.append(seq)
        return seq

    def cancel(self, seq: Seq) -> None:
        """End a sequence wherever it is. What it has computed stays available as a prefix."""
        seq.finish("abort")
        try:
            self.scheduler.retire(seq)
        except Exception:
            log.exception("A finished sequence could not be parked")

    def step(self) -> Updates:
        """A round for all sequences that are decoding, and then a chunk of one prompt.

        An exception ends the sequences that it touched, with the finish reason "error".
        """
        self.scheduler.schedule()
        updates = []
        if decoding := [seq for seq in self.scheduler.running if not seq.is_prefilling]:
            updates += self._guarded(self._round, decoding)
        if prefilling := self.scheduler.next_to_prefill():
            updates += self._guarded(self._prefill, [prefilling])
        return updates

    def save(self) -> None:
        """Keep what the budget has learned for the next start."""
        self.planner.save()

    def _round(self, seqs: Sequence[Seq]) -> Updates:
        """Commit the pending path, propose, verify, accept."""
        start = time.perf_counter()
        for seq in seqs:
            if seq.ahead is None:
                seq.commit()
        plan = self.planner.propose(seqs)
        draft_ms = ms_since(start)
        logits = self._verify(plan)
        ids = self._choose(seqs, plan.trees, logits)
        if queues := self._may_queue_ahead(plan):
            self._queue_ahead(seqs, ids)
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
            trace = Trace.of(tree, best, path) if seq.request.trace else None
            updates.append((seq, seq.report(tokens, pieces, logprobs, len(tree), trace)))
        # Where two passes overlap, the wait is the time of neither.
        pass_ms = None if plan.is_queued or queues else verify_ms
        self.planner.learn(plan, [update.tokens for _, update in updates], pass_ms)
        return updates

    def _verify(self, plan: Plan) -> list[mx.array]:
        """The logits of each tree's rows, which the device has begun on."""
        queued = [seq.ahead for seq in plan.seqs if seq.ahead is not None]
        for seq in plan.seqs:
            if seq.ahead is not None and len(queued) < len(plan.seqs):
                seq.commit()  # the batch has changed
            seq.ahead = None
        if len(queued) == len(plan.seqs):
            return queued
        members = zip(plan.seqs, plan.trees, strict=True)
        logits = self.model.target.forward([Segment(s.cache, t, len(t)) for s, t in members])
        mx.async_eval(logits)  # a grammar's masks are made meanwhile
        return logits

    def _may_queue_ahead(self, plan: Plan) -> bool:
        return (
            self.model.backend.traits.queues_ahead
            and not self.model.target.no_trees  # a stock cache cannot take a row back
            and len(plan.seqs) == self.num_running  # or a prompt would wait behind it
            and all(s.output.remaining > 1 and s.request.logprobs is None for s in plan.seqs)
            and self.planner.stays_plain(plan)
        )

    def _queue_ahead(self, seqs: Sequence[Seq], ids: Sequence[mx.array]) -> None:
        """Start the next round's pass, on tokens that the device has yet to choose."""
        mx.async_eval(ids)
        segments = []
        for seq, anchor in zip(seqs, ids, strict=True):
            seq.cache.commit([0])  # a lone root is always accepted
            segments.append(Segment(seq.cache, Tree.chain([0]), 1, anchor=anchor))
        for seq, logits in zip(seqs, self.model.target.forward(segments), strict=True):
            seq.ahead = logits
        mx.async_eval([seq.ahead for seq in seqs])

    def _prefill(self, seqs: Sequence[Seq]) -> Updates:
        """A chunk of a prompt: a chain that is accepted whole. The last gives a token."""
        (seq,), start = seqs, time.perf_counter()
        self.scheduler.start_prefill(seq)
        first, end = seq.num_computed, seq.snapshot_at[0] if seq.snapshot_at else len(seq.tokens)
        rows = self.model.memory.prefill_rows(first, end - first, hurried=self.num_running > 1)
        rows = min(rows, MAX_ROWS) if seq.scores_prompt else rows  # memory allows so many logits
        is_last = rows == seq.num_uncomputed
        chunk = Tree.chain(seq.tokens[first : first + rows])
        outputs = rows if seq.scores_prompt else int(is_last)
        (logits,) = self.model.target.forward([Segment(seq.cache, chunk, outputs, is_prefill=True)])
        if seq.scores_prompt and (following := seq.tokens[first + 1 : first + rows + 1]):
            seq.prompt_logprobs[first:] = measure(
                self.model.backend, logits[: len(following)], following, seq.request.logprobs or 0
            )
        if is_last:
            anchor = Tree.chain(seq.tokens[-1:])
            tokens, pieces = seq.emit(*_wait_for(self._choose([seq], [anchor], [logits[-1:]])))
            logprobs = self._logprobs(seq, logits, [outputs - 1], tokens)
        seq.pend_path = list(range(rows))
        self.planner.catch_up(seq)
        if seq.snapshot_at and seq.snapshot_at[0] == seq.num_computed:
            seq.snapshot()
        seq.timings.prefill_ms += ms_since(start)
        seq.timings.ttft_ms = seq.timings.ttft_ms or is_last * ms_since(seq.request.arrival)
        trace = Trace() if seq.request.trace else None
        return [(seq, seq.report(tokens, pieces, logprobs, trace=trace))] if is_last else []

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

    def _guarded(self, work: Callable[[Sequence[Seq]], Updates], seqs: Sequence[Seq]) -> Updates:
        try:
            updates = work(seqs)
        except Exception as error:
            log.exception("A pass failed, which ends %d request(s)", len(seqs))
            updates = [(seq, seq.fail(error)) for seq in seqs]
            self.scheduler.prefixes.clear()  # it may have been for want of memory
            mx.clear_cache()
        for seq in seqs:
            if seq.finish_reason:
                self.cancel(seq)
        return updates


def _wait_for(choices: list[mx.array]) -> list[list[int]]:
    mx.eval(choices)
    return [[token for (token,) in cast(list[list[int]], ids.tolist())] for ids in choices]
