"""An encoder on the engine thread, where its batches take a step at a time between rounds."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from functools import cached_property
from typing import Any, Generic, TypeVar

from quickset_engine import ModelInfo, Options, RequestError, Sampling
from quickset_engine.backends import load_backend, machine
from quickset_engine.errors import LoadError
from quickset_engine.models.encoders import Encoder, EncoderCheckpoint
from quickset_engine.scheduling.memory import size_text

from ..http.errors import ApiError
from ..metrics import ModelMetrics
from .offers import Offer
from .resident import Resident, Unfinished

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Steps = Generator[None, None, Result]


class Task(Generic[Result]):
    """One request. Each `yield` of its work ends a step, and what that returns is the result."""

    def __init__(self, model: str, work: Callable[[Encoder], Steps[Result]], tokens: int) -> None:
        self.model, self.work, self.tokens = model, work, tokens
        self.arrival = time.perf_counter()
        self.abandoned = False
        self.outcome: Future[Result] = Future()
        self.outcome.set_running_or_notify_cancel()  # so that only the engine's side ends it

    def abandon(self) -> None:
        """Nobody is listening any more."""
        self.abandoned = True

    async def result(self) -> Result:
        return await asyncio.wrap_future(self.outcome)


class EncoderModel(Resident[Task[Any]]):
    """Its tasks take turns, so a query does not wait for a large batch."""

    def __init__(self, offer: Offer, options: Options, unfinished: Unfinished) -> None:
        super().__init__(offer, ModelMetrics(lambda: unfinished.count(offer.name)))
        self.context = None  # until its tokenizer has been read, which may state a shorter one
        self._options, self._unfinished = options, unfinished
        self._encoder: Encoder | None = None
        self._tasks: deque[tuple[Task[Any], Steps[Any]]] = deque()
        self.metrics.num_running = lambda: len(self._tasks)

    @cached_property
    def checkpoint(self) -> EncoderCheckpoint:
        checkpoint = EncoderCheckpoint(self.offer.source)
        self.context = checkpoint.context
        return checkpoint

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def plan(self) -> None:
        self.weights, limit = self.checkpoint.nbytes, self._options.memory or machine.safe_memory()
        if self.weights > limit:
            raise LoadError(
                f"{size_text(limit)} of memory is too little: the weights take"
                f" {size_text(self.weights)}; see --memory"
            )

    def load(self) -> None:
        backend = load_backend(self._options.kernels, self._options.home)
        self._encoder = Encoder(self.checkpoint, self._options, backend)
        self.metrics.memory = {"weights": self.weights}
        context, vocab = self.checkpoint.context, self.checkpoint.files.vocab
        self.info = ModelInfo(
            self.name, "none", context, context, vocab, backend.name, backend.fallbacks, Sampling()
        )

    def unload(self) -> None:
        self._encoder, self.metrics.memory = None, {"weights": 0}

    def add(self, request: Sequence[Task[Any]]) -> None:
        self._tasks += [(task, self._steps(task)) for task in request]

    def step(self) -> None:
        task, steps = self._tasks.popleft()
        try:
            if task.abandoned:
                raise ApiError.client_left()
            next(steps)
            self._tasks.append((task, steps))
        except StopIteration as end:
            if self._end(task, "stop"):
                task.outcome.set_result(end.value)
        except (ApiError, RequestError) as error:
            self.fail(task, ApiError.of(error))
        except Exception:
            log.exception("%s failed on a batch", self.name)
            self.fail(task, ApiError.engine_failed())

    def fail(self, work: Task[Any], error: ApiError) -> None:
        reason = "abort" if work.abandoned else "error"
        work.abandon()
        if self._end(work, reason):
            work.outcome.set_exception(error)

    def _steps(self, task: Task[Result]) -> Steps[Result]:
        assert self._encoder
        return (yield from task.work(self._encoder))

    def _end(self, task: Task[Any], reason: str) -> bool:
        """False if it has ended already."""
        with self._unfinished.holds(task, ends=True) as is_open:
            if is_open:
                seconds = time.perf_counter() - task.arrival
                log.info(f"{self.name} finish={reason} prompt={task.tokens} ms={seconds * 1e3:.0f}")
                self.metrics.count_batch(reason, task.tokens, seconds)
            return is_open
