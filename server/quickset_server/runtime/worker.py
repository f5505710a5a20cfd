"""The one thread that owns the engine, and the bounded queue that leads to it."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

from quickset_engine import Engine, RequestError, Seq, Timings, Update
from quickset_engine.backends import machine

from ..config import Config
from ..http.errors import ApiError
from ..metrics import Metrics
from .fair_queue import FairQueue
from .job import Job

log = logging.getLogger(__name__)

SAVE_EVERY_S = 30
WATCH_EVERY_S = 0.1
IDLE_S = 0.1  # without a request, before the disk cache is written
STARTING_S = 0.2  # between two steps; a further choice compiles its grammar as it starts
SPARE_CONNECTIONS = 1 / 8  # of all, which no queue may take from /health


class Worker:
    """Loads the engine on a thread of its own, and returns once it is ready.

    A second thread watches it, so that no request waits on an engine that will never answer.
    """

    def __init__(self, load: Callable[[], Engine], config: Config) -> None:
        self.engine: Engine | None = None  # for as long as its thread runs
        self._config = config
        self._inbox: SimpleQueue[Sequence[Job] | None] = SimpleQueue()
        self._places = min(
            config.engine.max_batch + config.max_queue,
            int(config.max_connections * (1 - SPARE_CONNECTIONS)),
        )
        self._preparing: set[asyncio.Task[object] | None] = set()  # the event loop's own
        # Each with its request's first job. Whoever takes one out sends its last update.
        self._unfinished: dict[Job, Job] = {}
        self._lock = threading.Lock()
        self._queue = FairQueue(config.engine.max_batch)  # the engine thread's own
        self._jobs: dict[Seq, Job] = {}  # likewise
        self._stuck_at = self._drained_at = math.inf
        self._stopped = threading.Event()
        self._is_saving = False

        loaded: Future[Engine] = Future()
        self._thread = threading.Thread(target=self._run, args=(load, loaded), daemon=True)
        self._thread.start()
        if loaded.exception():
            self._thread.join()
        engine = loaded.result()
        self.info = engine.info
        self.tokenizer = engine.tokenizer
        self.vocabulary = engine.vocabulary
        self.metrics = Metrics(engine.info, lambda: self._stats, self._occupancy)
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def num_requests(self) -> int:
        """Being prepared, waiting or running."""
        with self._lock:
            return len(self._preparing) + len(set(self._unfinished.values()))

    @property
    def trouble(self) -> str | None:
        """Why requests cannot be served now."""
        if not self._thread.is_alive():
            return "the engine has stopped"
        if time.monotonic() > self._stuck_at:
            return f"the engine has been in one step for over {self._config.stall_s:g} s"
        return "the server is shutting down" if self._drained_at < math.inf else None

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

    def submit(self, jobs: Sequence[Job]) -> None:
        """The jobs of one request take one place."""
        self._preparing.discard(asyncio.current_task())
        self.check_room()
        with self._lock:
            self._unfinished |= dict.fromkeys(jobs, jobs[0])
        self._inbox.put(jobs)

    def drain(self, seconds: float) -> None:
        """Take no more requests, and end with an error those that last longer than this."""
        self._drained_at = min(self._drained_at, time.monotonic() + seconds)

    def stop(self) -> None:
        self._stopped.set()
        self._inbox.put(None)
        self._thread.join(timeout=10)
        if self._is_saving:
            self._thread.join()

    def _occupancy(self) -> tuple[int, int]:
        running = self.engine.num_running if self.engine else 0
        return running, max(0, len(self._unfinished) - running)

    def _run(self, load: Callable[[], Engine], loaded: Future[Engine]) -> None:
        try:
            self.engine = engine = load()
            with suppress(RequestError):  # now, because it holds the GIL for up to a second
                engine.vocabulary.load()
            self._stats = engine.stats()
            loaded.set_result(engine)
            self._serve(engine)
        except BaseException as error:
            if loaded.done():
                log.exception("The engine has stopped")
            else:
                loaded.set_exception(error)
        finally:
            self.engine = None
            machine.release_thread()

    def _serve(self, engine: Engine) -> None:
        next_save = 0.0
        while self._take_jobs(engine):
            self._stuck_at = time.monotonic() + self._config.stall_s
            self._step(engine)
            self._stuck_at = math.inf
            if not self._queue and time.monotonic() > next_save:
                engine.planner.save()
                next_save = time.monotonic() + SAVE_EVERY_S
        self._is_saving = True
        engine.save()

    def _next_jobs(self, engine: Engine) -> Sequence[Job] | None:
        """Wait for them, and meanwhile write the disk cache, a file at a time."""
        with suppress(Empty):
            return self._inbox.get(timeout=IDLE_S)
        while self._inbox.empty() and engine.write_cache():
            self._stats = engine.stats()
        return self._inbox.get()

    def _take_jobs(self, engine: Engine) -> bool:
        """Move new jobs into the engine, and wait for one if it is idle. False means stop."""
        while not (self._queue and self._inbox.empty()):
            if (jobs := self._next_jobs(engine)) is None:
                return False
            self._queue.add(jobs)
        until = time.monotonic() + STARTING_S
        for job in self._queue.release():
            if not self._start(engine, job):
                self._queue.finish(job)
            if time.monotonic() > until:
                break
        return True

    def _start(self, engine: Engine, job: Job) -> bool:
        if job.abandoned:
            self._deliver(job, Update([], "", 0, Timings(), "abort"))
            return False
        try:
            self._jobs[engine.submit(job.request)] = job
        except Exception:
            log.exception("A request could not be started")
            self._fail(job)
            return False
        return True

    def _step(self, engine: Engine) -> None:
        updates = []
        for seq in [seq for seq, job in self._jobs.items() if job.abandoned]:
            engine.cancel(seq)
            updates.append((seq, seq.report([], [])))
        updates += engine.step()
        self._stats = engine.stats()
        for seq, update in updates:
            self._deliver(self._jobs[seq], update)
            if update.finish_reason:
                self._queue.finish(self._jobs.pop(seq))

    def _deliver(self, job: Job, update: Update) -> None:
        with self._lock:
            if job not in self._unfinished:
                return
            if update.finish_reason:
                del self._unfinished[job]
            self.metrics.observe(update, len(job.request.prompt), job.completion_tokens)
            job.deliver(update)

    def _fail(self, job: Job, error: ApiError | None = None) -> None:
        job.abandon()
        self._deliver(job, Update([], "", 0, Timings(), "error", error=error))

    def _watch(self) -> None:
        while not self._stopped.wait(WATCH_EVERY_S):
            overdue = time.monotonic() > min(self._stuck_at, self._drained_at)
            if self._unfinished and (overdue or not self._thread.is_alive()):
                trouble = self.trouble or "the engine has stalled"
                log.error("Ending %d request(s): %s", len(self._unfinished), trouble)
                for job in list(self._unfinished):
                    self._fail(job, ApiError(503, trouble))
