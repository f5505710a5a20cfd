"""A language model on the engine thread: its engine while it is loaded, and its jobs."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from quickset_engine import Engine, ModelInfo, Options, RequestError, Seq, Timings, Update
from quickset_engine.models import Checkpoint
from quickset_engine.outline import options_for, outline, plan_memory
from quickset_engine.scheduling.memory import Memory
from quickset_engine.scheduling.scheduler import HEADROOM

from ..metrics import LanguageMetrics
from .fair_queue import FairQueue
from .job import Job
from .offers import Offer
from .resident import Resident, Unfinished

log = logging.getLogger(__name__)

SAVE_EVERY_S = 30
STARTING_S = 0.2  # between two steps; a further choice compiles its grammar as it starts


class LanguageModel(Resident[Job]):
    grows = True

    def __init__(self, offer: Offer, options: Options, unfinished: Unfinished) -> None:
        self.metrics: LanguageMetrics = LanguageMetrics(lambda: unfinished.count(offer.name))
        super().__init__(offer, self.metrics)
        self.engine: Engine | None = None
        self.metrics.num_running = lambda: engine.num_running if (engine := self.engine) else 0
        self.context = self.context and min(self.context, options.context or self.context)
        self._server_options = options
        self._unfinished = unfinished
        self._queue = FairQueue(options.max_batch)
        self._jobs: dict[Seq, Job] = {}
        self._lengths: dict[Job, int] = {}  # that each job may grow to, until it ends
        self._towers: dict[Job, int] = {}  # the bytes that each job needs for its images
        self._memory: Memory | None = None  # planned, and once loaded the engine's own
        self._next_save = 0.0

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.offer.source)

    @cached_property
    def options(self) -> Options:
        return options_for(self.checkpoint, self._server_options)

    @cached_property
    def info(self) -> ModelInfo:
        """Each load replaces it."""
        return replace(outline(self.checkpoint, self.options), name=self.name)

    @cached_property
    def new_engine(self) -> Callable[[], Engine]:
        return lambda: Engine(self.offer.source, self.options)

    @property
    def is_busy(self) -> bool:
        return bool(self._queue)

    def plan(self) -> None:
        if not self._memory:
            self._follow(plan_memory(self.offer.source, self.options))

    def load(self) -> None:
        self.adopt(self.new_engine())

    def adopt(self, engine: Engine) -> None:
        self.engine, self.info = engine, replace(engine.info, name=self.name)
        self.context, self.capacity = engine.info.context, engine.info.capacity
        self._follow(engine.model.memory)
        self.metrics.loaded(engine.info, engine.stats())

    def unload(self) -> None:
        self.engine = self._memory = None  # the plan of an engine refers to its weights
        self.metrics.unloaded()

    def add(self, request: Sequence[Job]) -> None:
        self._queue.add(request)
        self._lengths |= {job: self._longest(job) for job in request}
        self._towers |= {job: self._for_tower(job) for job in request}

    def step(self) -> None:
        engine = self.engine
        assert engine
        self._start_jobs(engine)
        updates = []
        for seq in [seq for seq, job in self._jobs.items() if job.abandoned]:
            engine.cancel(seq)
            updates.append((seq, seq.report([], [])))
        updates += engine.step()
        self._report()
        for seq, update in updates:
            self._deliver(self._jobs[seq], update)
            if update.finish_reason:
                self._finish(self._jobs.pop(seq))
        if not self._queue and time.monotonic() > self._next_save:
            engine.planner.save()
            self._next_save = time.monotonic() + SAVE_EVERY_S

    def fail(self, work: Job, error: Exception | None = None) -> None:
        is_unheard = work.abandoned
        work.abandon()
        update = Update([], "", 0, Timings(), "abort" if is_unheard else "error", error=error)
        self._deliver(work, update)

    def reserved(self, request: Sequence[Job] = ()) -> int:
        """The scheduler can preempt all sequences but one, so the longest is what counts."""
        lengths = [*self._lengths.values(), *map(self._longest, request)]
        tower = max([*self._towers.values(), *map(self._for_tower, request)], default=0)
        return max(self._needed(max(lengths)), self._running) + tower if lengths else 0

    @property
    def wanted(self) -> int:
        lengths = {job: len(job.request.prompt) for job in self._lengths}
        lengths |= {job: len(seq.tokens) for seq, job in self._jobs.items()}
        batch = list(lengths.items())[: self._server_options.max_batch]
        caches = sum(self._needed(min(n + HEADROOM, self._lengths[job])) for job, n in batch)
        return caches + max(self._towers.values(), default=0)

    @property
    def parked(self) -> int:
        return self.engine.scheduler.kept if self.engine else 0

    def allow(self, nbytes: int) -> int:
        if self.engine:
            scheduler, parked = self.engine.scheduler, self.parked
            self.engine.model.memory.for_caches = nbytes
            scheduler.shrink()
            if self.parked != parked:
                self._report()
        return self._running + self.parked

    def write_cache(self) -> bool:
        if has_written := bool(self.engine and self.engine.write_cache()):
            self._report()
        return has_written

    def save(self, is_unloading: bool = False) -> None:
        if self.engine:
            if is_unloading:
                self.engine.scheduler.parking.store.persist_short()
            self.engine.save()
            self._report()

    @property
    def _running(self) -> int:
        running = self.engine.scheduler.running if self.engine else ()
        return sum(self._needed(len(seq.tokens)) for seq in running)

    def _follow(self, memory: Memory) -> None:
        self._memory, self.weights = memory, memory.weights
        self.working = memory.buffer_cache + memory.working(memory.capacity)

    def _needed(self, tokens: int) -> int:
        assert self._memory
        return self._memory.needed(min(tokens, self._memory.capacity))

    def _longest(self, job: Job) -> int:
        return len(job.request.prompt) + (job.request.max_tokens or self.info.context)

    def _for_tower(self, job: Job) -> int:
        return vision.needed(job.request.images) if (vision := self.info.vision) else 0

    def _start_jobs(self, engine: Engine) -> None:
        until = time.monotonic() + STARTING_S
        for job in self._queue.release():
            if not self._start(engine, job):
                self._finish(job)
            if time.monotonic() > until:
                break

    def _start(self, engine: Engine, job: Job) -> bool:
        if job.abandoned:
            self.fail(job)
            return False
        try:
            self._jobs[engine.submit(job.request)] = job
        except RequestError as error:  # it was prepared before the capacity was known
            self.fail(job, error)
            return False
        except Exception:
            log.exception("A request could not be started")
            self.fail(job)
            return False
        return True

    def _finish(self, job: Job) -> None:
        self._queue.finish(job)
        del self._lengths[job], self._towers[job]

    def _deliver(self, job: Job, update: Update) -> None:
        with self._unfinished.holds(job, ends=bool(update.finish_reason)) as is_open:
            if is_open:
                self.metrics.observe(update, len(job.request.prompt), job.completion_tokens)
                job.deliver(update)

    def _report(self) -> None:
        if self.engine:
            self.metrics.update(self.engine.stats())


class DefaultModel(LanguageModel):
    """The one of `--model`. It is loaded at the start, and with the options as they were given."""

    def __init__(self, load: Callable[[], Engine], unfinished: Unfinished) -> None:
        engine = load()
        with suppress(RequestError):  # now, because it holds the GIL for up to a second
            engine.vocabulary.load()
        self.checkpoint, self.options = engine.model.checkpoint, engine.options
        self.new_engine = load
        name, folder = engine.info.name, self.checkpoint.folder
        super().__init__(Offer(name, name, folder), engine.options, unfinished)
        self.adopt(engine)
