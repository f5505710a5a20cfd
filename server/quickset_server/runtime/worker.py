"""The one thread that does all MLX work, and the bounded queue that leads to it."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from quickset_engine.api import Finder, Host, ServedModel, Updates, machine

from ..config import Config
from ..http.errors import ApiError
from ..http.threads import off_loop
from ..metrics import Metrics
from .job import ClientJob, Unfinished

log = logging.getLogger(__name__)

WATCH_EVERY_S = 0.1
IDLE_S = 0.1  # without a request, before the disk cache is written
SPARE_CONNECTIONS = 1 / 8  # of all, which no queue may take from /health

Result = TypeVar("Result")
Message = Sequence[ClientJob] | Callable[[], None] | None  # a request, an errand, or the end
FindModels = Callable[[], Sequence[ServedModel[Any]]]


class Worker:
    """Runs the engine's `Host` on a thread of its own, and returns once the default is loaded.

    A second thread watches it, so that no request waits on an engine that will never answer.
    """

    def __init__(self, config: Config, find: FindModels | None = None) -> None:
        """`find` lists the models to serve, in the place of those that the config names."""
        self.unfinished = Unfinished(lambda job, update: self.metrics.observe(job, update))
        self._config = config
        self._inbox: SimpleQueue[Message] = SimpleQueue()
        self._places = min(
            config.engine.max_batch + config.max_queue,
            int(config.max_connections * (1 - SPARE_CONNECTIONS)),
        )
        self._preparing: set[asyncio.Task[object] | None] = set()  # the event loop's own
        self._stuck_at = self._drained_at = math.inf
        self._drained_for: str | None = None
        self._stopped = threading.Event()
        self._is_saving = False
        self._refreshing = asyncio.Lock()

        self._finder = finder = Finder(config.offers, config.engine)
        self._finds_more = not find
        find, ready = find or finder.at_start, Future[Host]()
        self._thread = threading.Thread(target=self._run, args=(find, ready), daemon=True)
        self._thread.start()
        if ready.exception():
            self._thread.join()
        self.host = ready.result()
        finder.has_loaded()
        self.metrics = Metrics(self.host, self.unfinished.count)
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def num_requests(self) -> int:
        """Being prepared, waiting or running."""
        return len(self._preparing) + self.unfinished.num_requests

    @property
    def trouble(self) -> str | None:
        """Why requests cannot be served now."""
        if not self._thread.is_alive():
            return "the engine has stopped"
        if time.monotonic() > self._stuck_at:
            return f"the engine has been in one step for over {self._config.stall_s:g} s"
        return self._drained_for

    def check_room(self) -> None:
        """Refuse now what `submit` would, to spare the work of preparing a request."""
        if trouble := self.trouble:
            raise ApiError(503, trouble, headers={"Retry-After": "10"})
        if (requests := self.num_requests) >= self._places:
            message = f"the queue is full: {requests} requests are running or waiting"
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Hold a place in the queue for the calling task, until it submits its jobs."""
        self.check_room()
        self._preparing.add(task := asyncio.current_task())
        try:
            yield
        finally:
            self._preparing.discard(task)

    def submit(self, jobs: Sequence[ClientJob]) -> None:
        """The jobs of one request take one place."""
        self._preparing.discard(asyncio.current_task())
        self.check_room()
        self.unfinished.add(jobs)
        self._inbox.put(jobs)

    def call(self, errand: Callable[[], Result]) -> Future[Result]:
        """Have the engine's thread do something between two steps."""
        done = Future[Result]()

        def run() -> None:
            try:
                done.set_result(errand())
            except Exception as error:  # the caller gets it
                done.set_exception(error)

        done.set_running_or_notify_cancel()
        self._inbox.put(run)
        return done

    async def ask(self, errand: Callable[[], Result]) -> Result:
        """Do the same, and wait for the result unless the engine is in trouble."""
        done = asyncio.wrap_future(self.call(errand))
        while not done.done():
            if trouble := self.trouble:
                raise ApiError(503, trouble)
            await asyncio.wait([done], timeout=WATCH_EVERY_S)
        return done.result()

    async def refresh(self) -> None:
        """Offer the models that have been pulled, or added to a folder, since the last look."""
        async with self._refreshing:
            if self._finds_more and await off_loop(self._finder.has_news):
                await self.ask(self._offer_news)

    def _offer_news(self) -> None:
        if news := self._finder.news(list(self.host.models.values())):
            log.info("Now also offered: %s", ", ".join(model.name for model in news))
            self.host.offer(news)

    def drain(self, seconds: float, cause: str | None = None) -> None:
        """Take no more requests, and end with an error those that last longer than this."""
        self._drained_for = cause or self._drained_for or "the server is shutting down"
        self._drained_at = min(self._drained_at, time.monotonic() + seconds)

    def stop(self) -> None:
        self._stopped.set()
        self._inbox.put(None)
        self._thread.join(timeout=10)
        if self._is_saving:
            self._thread.join()

    def _run(self, find: FindModels, ready: Future[Host]) -> None:
        try:
            with closing(Host(find(), self._config.idle_unload_s)) as host:
                ready.set_result(host)
                self._serve(host)
        except BaseException as error:  # the watchdog answers the clients
            if ready.done():
                log.exception("The engine has stopped")
            else:
                ready.set_exception(error)
        finally:
            machine.release_thread()

    def _serve(self, host: Host) -> None:
        while self._take_requests(host):
            self._deliver(host.admit())  # a load is no stall, however long it takes
            self._stuck_at = time.monotonic() + self._config.stall_s
            self._deliver(host.step())
            self._stuck_at = math.inf
        self._is_saving = True
        host.save()

    def _deliver(self, updates: Updates) -> None:
        for job, update in updates:
            self.unfinished.deliver(job, update)

    def _take_requests(self, host: Host) -> bool:
        """Take in all that have come. If there is nothing to do, wait. False means stop."""
        with suppress(Empty):
            while not (host.has_work and self._inbox.empty()):
                if (request := self._next_request(host)) is None:
                    return False
                if callable(request):
                    request()
                    break  # so that `admit` acts on what it has changed
                host.submit(request)
        return True

    def _next_request(self, host: Host) -> Message:
        """Meanwhile write the disk cache, a file at a time. `Empty` means `admit` is due."""
        with suppress(Empty):
            return self._inbox.get(timeout=IDLE_S)
        while self._inbox.empty() and host.write_cache():
            pass
        return self._inbox.get(timeout=min(host.patience, threading.TIMEOUT_MAX / 2))

    def _watch(self) -> None:
        while not self._stopped.wait(WATCH_EVERY_S):
            overdue = time.monotonic() > min(self._stuck_at, self._drained_at)
            if (overdue or not self._thread.is_alive()) and (jobs := list(self.unfinished.jobs)):
                error = ApiError(503, self.trouble or "the engine has stalled")
                log.error("Ending %d request(s): %s", len(jobs), error)
                for job in jobs:
                    self._deliver([job.end("abort" if job.abandoned else "error", error)])
                    job.abandon()
