"""The engine: advances its sequences one step at a time."""

import logging
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import mlx.core as mx

from .errors import RequestError
from .loading.loaded import LoadedModel
from .options import Options
from .request import Request, Stats, Update, ms_since
from .rounds import Rounds, Updates
from .sampling.limits import Limit, MinTokens, ThoughtLimit
from .sampling.output import OutputProcessor, StopMatcher, decoder
from .scheduling.prefill import Chunk
from .scheduling.prefix_cache import PrefixCache
from .scheduling.scheduler import Scheduler
from .seq import Seq, Status
from .speculation.planner import Planner
from .vision import Placement

log = logging.getLogger(__name__)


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
            model = LoadedModel.load(model, options or Options())
        elif options:
            raise TypeError("a loaded model has its options already")
        self.model = model
        self.options, self.info = model.options, model.info
        self.tokenizer, self.vocabulary = model.tokenizer, model.vocabulary
        self.planner = planner or model.new_planner()
        prefix_cache = PrefixCache(model.new_store(), self.planner.catch_up, model.boundaries)
        self.scheduler = Scheduler(
            self.options.max_batch, model.memory, prefix_cache, model.tower, model.adapters
        )
        self._rounds = Rounds(model, self.planner, self.scheduler)
        self._shares_passes = model.shares_passes

    @property
    def num_waiting(self) -> int:
        return len(self.scheduler.waiting)

    @property
    def num_running(self) -> int:
        return len(self.scheduler.running)

    def stats(self) -> Stats:
        scheduler, memory = self.scheduler, self.model.memory
        store = scheduler.prefix_cache.store
        disk = store.tiers.disk
        return Stats(
            memory_limit=memory.limit,
            weights=memory.weights,
            cache_limit=scheduler.limit,
            running_caches=scheduler.caches,
            parked_caches=scheduler.prefix_cache.nbytes,
            mlx_active=mx.get_active_memory(),
            mlx_cached=mx.get_cache_memory(),
            mlx_peak=mx.get_peak_memory(),
            parked=len(store),
            preemptions=scheduler.preemptions,
            disk_limit=disk.limit if disk else 0,
            disk_bytes=disk.used if disk else 0,
            disk_written=disk.bytes_written if disk else 0,
            disk_read=disk.bytes_read if disk else 0,
            disk_tokens=store.disk_tokens,
            disk_errors=disk.errors if disk else 0,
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
        adapter_key = self.model.adapter_key(request.adapters)
        room = self._capacity(request) - len(request.prompt)
        ends = {*request.stop_tokens, *(() if request.ignore_eos else self.tokenizer.eos_token_ids)}
        hidden = self.model.special.difference(request.markers)
        spellings = {t: self.tokenizer.convert_ids_to_tokens(t) for t in hidden if request.stop}
        output = OutputProcessor(
            decoder(self.tokenizer, hidden),
            eos=ends,
            stops=StopMatcher(request.stop, spellings),
            max_tokens=min(request.max_tokens or room, room),
            context=request.prompt[-4:] if request.continues else (),
            min_tokens=request.min_tokens,
            until=request.until() if request.until else None,
        )
        limits: list[Limit] = [MinTokens(request.min_tokens, ends)] if request.min_tokens else []
        if request.thought:
            limits.append(ThoughtLimit(request.thought, self.tokenizer, self.vocabulary))
        tower = self.model.tower if request.images else None
        images = Placement(tower, request.prompt, request.images) if tower else None
        new_cache = self.model.target.new_cache
        seq = Seq(request, output, new_cache, self.info.vocab, limits, images, adapter_key)
        if images and self.scheduler.bytes_for([seq]) > self.model.memory.for_caches:
            raise RequestError(
                "memory cannot hold this prompt beside the vision tower; see --memory",
                "prompt",
                "context_length_exceeded",
            )
        for drafter in self.planner.drafters:
            seq.add_drafter(drafter.name, drafter.new_state)
        self.scheduler.waiting.append(seq)
        return seq

    def cancel(self, seq: Seq) -> None:
        """End a sequence wherever it is. What it has computed stays available as a prefix."""
        seq.finish("abort")
        self.scheduler.retire(seq)

    def step(self) -> Updates:
        """A round for all sequences that are decoding, and in its pass a chunk of one prompt.

        An exception ends the sequences that it touched, with the finish reason "error".
        """
        self.scheduler.schedule()
        decoding = [seq for seq in self.scheduler.running if not seq.is_prefilling]
        updates: Updates = []
        chunks: list[Chunk] = []
        if prefilling := self.scheduler.next_to_prefill():
            updates += self._guarded([prefilling], partial(self._next_chunk, prefilling, chunks))
        if decoding:
            rider = chunks[0] if chunks and self._shares_passes else None
            updates += self._guarded(decoding, partial(self._rounds.round, decoding, rider), rider)
        for chunk in chunks:
            if chunk.seq.status is Status.RUNNING:
                updates += self._guarded([chunk.seq], partial(self._rounds.prefill, chunk))
        if not self.num_running:
            self._shares_passes = self.model.shares_passes
        return updates

    def write_cache(self) -> bool:
        """Write one file of the disk cache, for a caller that is idle. False if none was due."""
        return self.scheduler.prefix_cache.store.tiers.write_next()

    def save(self) -> None:
        """Keep what the budget has learned, and all that is due for the disk cache."""
        self.planner.save()
        while self.write_cache():
            pass

    def _capacity(self, request: Request) -> int:
        """Count the tokens that memory holds beside a request's adapters."""
        if not (request.adapters and (adapters := self.model.adapters)):
            return self.info.capacity
        memory = self.model.memory
        room, lengths = (
            memory.for_caches - adapters.bytes_of(request.adapters),
            range(self.info.capacity),
        )
        capacity = bisect_right(lengths, room, key=lambda length: memory.needed(length + 1))
        if capacity <= len(request.prompt):
            problem = "memory cannot hold this prompt beside its adapter; see --memory"
            raise RequestError(problem, "prompt", "context_length_exceeded")
        return capacity

    def _next_chunk(self, seq: Seq, chunks: list[Chunk]) -> Updates:
        started, is_new = time.perf_counter(), seq.status is Status.ADMITTED
        self.scheduler.start_prefill(seq)
        if not seq.is_prefilling:  # it was preempted, and has found all its state again
            return []
        memory, first, is_hurried = self.model.memory, seq.num_computed, self.num_running > 1
        if seq.images and is_hurried:
            end = first + Chunk.rows_for(seq, memory, is_hurried)
            if not seq.images.is_ready(first, end, seq.request.scope):
                seq.timings.prefill_ms += ms_since(started)
                return []
        chunks.append(Chunk(seq, memory, is_hurried, started))
        return [(seq, update) for update in chunks[0].progress() if is_new]

    def _guarded(
        self, seqs: Sequence[Seq], work: Callable[[], Updates], rider: Chunk | None = None
    ) -> Updates:
        lengths = [len(seq.tokens) for seq in seqs]
        try:
            updates = work()
        except Exception as error:
            if rider:
                self.scheduler.restart(rider.seq)
            if rider and lengths == [len(seq.tokens) for seq in seqs]:
                log.exception("A shared pass failed, so its requests start again, apart")
                self._shares_passes, updates = False, []
                for seq in seqs:
                    self.scheduler.restart(seq)
            else:
                log.exception("A pass failed, which ends %d request(s)", len(seqs))
                updates = [(seq, seq.fail(error)) for seq in seqs]
            self.scheduler.prefix_cache.shrink(0)  # it may have been for want of memory
            mx.clear_cache()
        for seq in seqs:
            if seq.finish_reason:
                self.cancel(seq)
        return updates
