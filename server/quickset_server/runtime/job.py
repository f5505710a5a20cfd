"""A job's way back from the engine thread to the event loop."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from quickset_engine.api import EncoderWork, Job, LoadError, Request, RequestError, Update

from ..http.errors import ApiError

log = logging.getLogger(__name__)

# The engine never waits for a reader. The replies' length limits what can pile up here.
Mailbox = asyncio.Queue[tuple["ClientJob", Update]]


class ClientJob(Job[Any]):
    """A job that a client waits for. It is made on the event loop."""

    def __init__(self, model: str, request: Any, prompt_tokens: int, mailbox: Mailbox) -> None:
        super().__init__(model, request)
        self.prompt_tokens, self.completion_tokens = prompt_tokens, 0
        self.arrival = time.perf_counter()
        self._loop, self._mailbox = asyncio.get_running_loop(), mailbox

    def abandon(self) -> None:
        """Nobody is listening any more."""
        self.abandoned = True

    def deliver(self, update: Update) -> None:
        self.completion_tokens += len(update.tokens)
        if update.finish_reason:
            log.info("%s", self._summary(update))
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._mailbox.put_nowait, (self, update))

    def _summary(self, last: Update) -> str:
        ms = (time.perf_counter() - self.arrival) * 1e3
        return f"{self.model} finish={last.finish_reason} prompt={self.prompt_tokens} ms={ms:.0f}"


class Choice(ClientJob):
    """One choice of a reply. `name` and `note` begin and end its line in the log."""

    def __init__(
        self, name: str, model: str, request: Request, mailbox: Mailbox, note: str
    ) -> None:
        super().__init__(model, request, len(request.prompt), mailbox)
        self._name, self._note = name, note

    def _summary(self, last: Update) -> str:
        t = last.timings
        speed = (self.completion_tokens - 1) / t.decode_ms * 1e3 if t.decode_ms else 0
        return (
            f"{self._name} finish={last.finish_reason} prompt={self.prompt_tokens}"
            f" cached={last.cached_tokens} completion={self.completion_tokens}"
            f" ttft_ms={t.ttft_ms:.0f} decode_ms={t.decode_ms:.0f} tokens/s={speed:.1f}"
            f" tokens/round={t.tokens_per_round:.2f} rows={t.mean_rows:.1f}{self._note}"
        )


class Batch(ClientJob):
    """A request whose end is all that matters: one to an encoder, or one that loads a model."""

    def __init__(self, model: str, work: EncoderWork | Request, tokens: int) -> None:
        super().__init__(model, work, tokens, Mailbox())

    async def outcome(self) -> Any:
        while not (update := (await self._mailbox.get())[1]).finish_reason:
            pass
        raise_failure(update)
        return self.result


def raise_failure(update: Update) -> None:
    if isinstance(update.error, ApiError | LoadError | RequestError):
        raise ApiError.of(update.error)
    if update.finish_reason in ("abort", "error"):
        raise ApiError.engine_failed()


class Unfinished:
    """All jobs that were submitted and have not ended. Two threads may try to end one."""

    def __init__(self, observe: Callable[[ClientJob, Update], None]) -> None:
        self.jobs: dict[ClientJob, ClientJob] = {}  # each with the first of its request
        self._observe, self._lock = observe, threading.Lock()

    @property
    def num_requests(self) -> int:
        with self._lock:
            return len(set(self.jobs.values()))

    def count(self, model: str) -> int:
        with self._lock:
            return sum(job.model == model for job in self.jobs)

    def add(self, request: Sequence[ClientJob]) -> None:
        with self._lock:
            self.jobs |= dict.fromkeys(request, request[0])

    def deliver(self, job: Job[Any], update: Update) -> None:
        """Pass an update on, unless the job has had its last."""
        with self._lock:
            if isinstance(job, ClientJob) and job in self.jobs:
                if update.finish_reason:
                    del self.jobs[job]
                self._observe(job, update)
                job.deliver(update)
