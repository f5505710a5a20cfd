"""A served encoder, whose batches take a step at a time between other models' rounds."""

import logging
from collections import deque
from collections.abc import Callable, Generator, Sequence
from functools import cached_property
from typing import Any

from ..backends import machine
from ..checkpoints.locating import offline
from ..encoders import Encoder, EncoderCheckpoint
from ..errors import LoadError, RequestError
from ..request import ModelInfo
from ..sampling import Sampling
from ..scheduling.memory import size_text
from .served import Job, ServedModel, Updates

log = logging.getLogger(__name__)

Steps = Generator[None, None, Any]  # each yield ends a step, and what it returns is the result
EncoderWork = Callable[[Encoder], Steps]


class EncoderModel(ServedModel[EncoderWork]):
    """Its jobs take turns, so that a query does not wait for a large batch."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._encoder: Encoder | None = None
        self._jobs: deque[tuple[Job[EncoderWork], Steps]] = deque()

    @cached_property
    def checkpoint(self) -> EncoderCheckpoint:
        with offline():
            checkpoint = EncoderCheckpoint(self.source)
        self.context = checkpoint.context
        return checkpoint

    @property
    def num_running(self) -> int:
        return len(self._jobs)

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs)

    def plan(self) -> None:
        self.weights, limit = self.checkpoint.nbytes, self.options.memory or machine.safe_memory()
        if self.weights > limit:
            raise LoadError(
                f"{size_text(limit)} of memory is too little: the weights take"
                f" {size_text(self.weights)}; see --memory"
            )

    def load(self) -> None:
        self._encoder = Encoder(self.checkpoint, self.options)
        backend, context = self._encoder.backend, self.checkpoint.context
        facts = self.checkpoint.files.vocab, backend.name, backend.fallbacks
        self.info = ModelInfo(self.name, "none", context, context, *facts, Sampling())

    def unload(self) -> None:
        self._encoder = None

    def add(self, request: Sequence[Job[EncoderWork]]) -> None:
        self._jobs += [(job, self._steps(job)) for job in request]

    def step(self) -> Updates:
        job, steps = self._jobs[0]
        try:
            if not job.abandoned:
                next(steps)
                self._jobs.rotate(-1)
                return []
            ending = job.end("abort")
        except StopIteration:
            ending = job.end("stop")
        except Exception as error:  # one batch must not end the others
            if not isinstance(error, RequestError):
                log.exception("%s failed on a batch", self.name)
            ending = job.end("error", error.with_traceback(None))
        self._jobs.popleft()
        return [ending]

    def _steps(self, job: Job[EncoderWork]) -> Steps:
        assert self._encoder
        job.result = yield from job.request(self._encoder)
