"""A served language model: its engine while it is loaded, and the jobs that it has admitted."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from ..backends import machine
from ..checkpoints import AdapterCheckpoint, Checkpoint
from ..checkpoints.locating import offline
from ..engine import Engine
from ..errors import LoadError, RequestError
from ..loading import catalog
from ..loading.loaded import LoadedModel
from ..loading.plan import LoadPlan, describe, plan_load
from ..models.lora import held_bytes
from ..request import ModelInfo, Request, Stats
from ..scheduling.memory import Memory
from ..seq import Seq
from ..vision import Family
from .fair_queue import FairQueue
from .served import Job, ServedModel, Updates

log = logging.getLogger(__name__)

SAVE_EVERY_S = 30
TEND_EVERY_S = 2.0
STARTING_S = 0.2  # between two steps; a further choice compiles its grammar as it starts
COUNTS = "preemptions", "disk_tokens", "disk_read", "disk_written", "disk_errors"  # in `Stats`


class LanguageModel(ServedModel[Request]):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.engine: Engine | None = None
        self.sampling: Mapping[str, Any] = {}  # changes to what its makers recommend
        self.adapters: Mapping[str, AdapterCheckpoint] = {}
        self.default_adapter = ""  # for requests that leave the choice to the server
        self.adapters_alive_s: dict[str, float] = {}
        self.stats: Stats | None = None  # as of the last step, while it is loaded
        self.disk_bytes = 0.0, 0  # when it last counted the disk cache of all models, and the count
        self._next_save = self._next_tending = 0.0
        self.counts = self._earlier_counts = dict.fromkeys(COUNTS, 0)  # over all loads
        self._plan: LoadPlan | None = None
        self._queue = FairQueue(self.options.max_batch)
        self._started: dict[Seq, Job[Request]] = {}
        self._needs: dict[Job[Request], int] = {}  # of every job that is admitted

    @cached_property
    def checkpoint(self) -> Checkpoint:
        with offline():
            return catalog.find(self.source)

    @cached_property
    def info(self) -> ModelInfo:  # type: ignore[override]
        """What is known without the weights, until a load replaces it."""
        return self._as_served(describe(self.checkpoint, self.options))

    @property
    def sees(self) -> bool:
        with suppress(LoadError):  # that shows when the model is loaded
            return self.info.vision is not None
        return False

    @property
    def is_busy(self) -> bool:
        return bool(self._needs)

    @property
    def num_running(self) -> int:
        return engine.num_running if (engine := self.engine) else 0

    @property
    def loaded_adapters(self) -> dict[str, int]:
        """The bytes of each adapter that is in memory."""
        adapters = engine.model.adapters if (engine := self.engine) else None
        return {name: adapters.bytes_of([name]) for name in adapters.used_at} if adapters else {}

    def tokenizer_for(self, adapter: str) -> Any:
        """An adapter that was saved with a tokenizer may have learnt another chat template."""
        base = self.checkpoint.tokenizer
        if not (adapter and (own := self.adapters[adapter]).has_tokenizer):
            return base
        if not own.tokenizer.get_vocab().items() <= base.get_vocab().items():
            raise LoadError(f"the adapter {own.name} has tokens that {self.name} lacks")
        own.tokenizer.eos_token_ids |= base.eos_token_ids
        return own.tokenizer if own.tokenizer.has_chat_template else base

    def expire_adapters(self, idle_s: float) -> None:
        if self.engine and (adapters := self.engine.model.adapters):
            alive, now = self.adapters_alive_s, time.monotonic()
            fresh = [n for n, at in adapters.used_at.items() if now < at + alive.get(n, idle_s)]
            before = set(adapters.used_at)
            self.engine.scheduler.unload_adapters(fresh)
            for name in before - adapters.used_at.keys():
                alive.pop(name, None)

    def plan(self) -> None:
        if not (self.engine or self._plan):
            self._plan = plan_load(self.source, self.options)
            self._follow(self._plan.memory)

    def load(self) -> None:
        self.engine = engine = Engine(self._load_weights())
        self._plan, self.checkpoint = None, engine.model.checkpoint
        self.info = self._as_served(engine.info)
        self.context, self.capacity = engine.info.context, engine.info.capacity
        self._follow(engine.model.memory)
        self._report()

    def unload(self) -> None:
        self.engine = self._plan = self.stats = None
        self._earlier_counts = self.counts

    def add(self, request: Sequence[Job[Request]]) -> None:
        self._queue.add(request)
        self._needs |= {job: self._need(job.request) for job in request}

    def start(self) -> Updates:
        """Hand the engine the jobs whose turn has come. Return those that end instead."""
        assert self.engine
        ended, until = Updates(), time.monotonic() + STARTING_S
        for job in self._queue.release():
            try:
                if job.abandoned:
                    ended.append(job.end("abort"))
                else:
                    self._started[self.engine.submit(job.request)] = job
            except Exception as error:  # one request must not end the others
                if not isinstance(error, RequestError):
                    log.exception("A request could not be started")
                ended.append(job.end("error", error))
            if ended and ended[-1][0] is job:
                self._finish(job)
            if time.monotonic() > until:
                break
        return ended

    def step(self) -> Updates:
        engine, steps = self.engine, []
        assert engine
        for seq in [seq for seq, job in self._started.items() if job.abandoned]:
            engine.cancel(seq)
            steps.append((seq, seq.report([], [])))
        steps += engine.step()
        updates: Updates = [(self._started[seq], update) for seq, update in steps]
        for seq, update in steps:
            if update.finish_reason:
                self._finish(self._started.pop(seq))
        self._report()
        if not self.is_busy and time.monotonic() > self._next_save:
            engine.planner.save()
            self._next_save = time.monotonic() + SAVE_EVERY_S
        return updates

    @property
    def used(self) -> int:
        """The bytes that its batch needs now."""
        return self.engine.scheduler.used if self.engine else 0

    @property
    def wanted(self) -> int:
        """The bytes that its batch needs for the next steps."""
        return self.engine.scheduler.wanted if self.engine else 0

    @property
    def kept(self) -> int:
        """The bytes that it only keeps for later."""
        return self.engine.scheduler.kept if self.engine else 0

    def reserved(self, request: Sequence[Job[Request]] = ()) -> int:
        """Return the bytes with which its jobs, and these further ones, are sure to end.

        The scheduler can preempt all sequences but one, so the largest job is what counts.
        """
        needs = [*self._needs.values(), *(self._need(job.request) for job in request)]
        return max([self.used, *needs])

    def allow(self, nbytes: int) -> None:
        """Limit its batch and its cached prefixes together. The prefixes give way at once."""
        if self.engine:
            scheduler, kept = self.engine.scheduler, self.kept
            scheduler.limit = nbytes
            scheduler.shrink()
            if self.kept != kept:
                self._report()

    def tend(self) -> None:
        """Let cached prefixes give way to the machine's other programs."""
        self.tend_every_s = TEND_EVERY_S if self.kept else math.inf
        if self.engine and time.monotonic() >= self._next_tending:
            scheduler, kept = self.engine.scheduler, self.kept
            scheduler.most_cached = machine.room_for_prefixes(kept, bool(self.options.memory))
            self.allow(scheduler.limit)
            if self.kept < kept:
                machine.free_memory()
            self._next_tending = time.monotonic() + TEND_EVERY_S / 2

    def write_cache(self) -> bool:
        """Write one file of the disk cache. Return False if none was due."""
        if has_written := bool(self.engine and self.engine.write_cache()):
            self._report()
        return has_written

    def save(self, is_unloading: bool = False) -> None:
        """Write what should outlast the process, or else the weights."""
        if self.engine:
            if is_unloading:
                self.engine.scheduler.prefix_cache.store.persist_short()
            self.engine.save()
            self._report()

    def _as_served(self, info: ModelInfo) -> ModelInfo:
        sampling = replace(info.sampling, **self.sampling)
        kept = {key: v for key, v in info.without_thinking.items() if key not in self.sampling}
        return replace(info, name=self.name, sampling=sampling, without_thinking=kept)

    def _load_weights(self) -> LoadedModel:
        assert self._plan
        return LoadedModel(self._plan)

    def _follow(self, memory: Memory) -> None:
        self.weights = memory.weights
        self.working = memory.limit - memory.weights - memory.for_caches

    def _need(self, request: Request) -> int:
        """Return the most that one job can take: its longest reply, and the tower for images."""
        if self.engine:
            memory, traits = self.engine.model.memory, self.engine.model.backend.traits
        else:
            assert self._plan
            memory, traits = self._plan.memory, self._plan.traits
        longest = len(request.prompt) + (request.max_tokens or memory.capacity)
        nbytes = memory.needed(min(longest, memory.capacity))
        nbytes += sum(held_bytes(self.adapters[n], memory.itemsize) for n in request.adapters)
        if request.images and isinstance(family := self.info.vision, Family):
            grids = [grid for image in request.images for grid in family.grids_of(image)]
            nbytes += family.tower_bytes(grids, traits)
        return nbytes

    def _finish(self, job: Job[Request]) -> None:
        self._queue.finish(job)
        del self._needs[job]

    def _report(self) -> None:
        assert self.engine
        self.stats = self.engine.stats()
        self.disk_bytes = time.monotonic(), self.stats.disk_bytes
        self.counts = {key: self._earlier_counts[key] + getattr(self.stats, key) for key in COUNTS}
