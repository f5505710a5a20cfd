"""The one thread that owns the engine, and the bounded queue that leads to it."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from quickset_engine import Engine, Seq, Update, machine
from quickset_engine.stopping import FinishReason

from .config import Config
from .errors import ApiError
from .job import Job
from .metrics import Metrics

log = logging.getLogger(__name__)

SAVE_EVERY_S = 30


class Worker:
    """Loads the engine on a thread of its own, and returns once it is ready."""

    def __init__(self, load: Callable[[], Engine], config: Config) -> None:
        self._inbox: SimpleQueue[Job | None] = SimpleQueue()
        self._capacity = config.engine.max_batch + config.max_queue
        self._unfinished: set[Job] = set()  # in the inbox or in the engine
        self._jobs: dict[Seq, Job] = {}
        loaded: Future[Engine] = Future()
        self._thread = threading.Thread(target=self._run, args=(load, loaded), daemon=True)
        self._thread.start()
        if loaded.exception():
            self._thread.join()
        self._engine = engine = loaded.result()
        self.info = engine.info
        self.tokenizer = engine.tokenizer
        self.metrics = Metrics(engine.info)
        self.metrics.gauge("num_requests_running", "Requests in the batch", self._num_running)
        self.metrics.gauge("num_requests_waiting", "Requests in the queue", self._num_waiting)

    @property
    def is_healthy(self) -> bool:
        return self._thread.is_alive()

    def submit(self, job: Job) -> None:
        self.info.admit(job.request)
        if not self.is_healthy:
            raise ApiError(503, "the engine has stopped; see the server's log")
        if len(self._unfinished) >= self._capacity:
            message = f"the queue is full: {self._capacity} requests are running or waiting"
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        self._unfinished.add(job)
        self._inbox.put(job)

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join(timeout=10)

    def _num_running(self) -> int:
        return self._engine.num_running

    def _num_waiting(self) -> int:
        return max(0, len(self._unfinished) - self._engine.num_running)

    def _run(self, load: Callable[[], Engine], loaded: Future[Engine]) -> None:
        try:
            loaded.set_result(load())
        except BaseException as error:
            loaded.set_exception(error)
        else:
            self._serve(loaded.result())
        finally:
            machine.release_thread()

    def _serve(self, engine: Engine) -> None:
        next_save = 0.0
        while self._take_jobs(engine):
            self._step(engine)
            if not self._jobs and time.monotonic() > next_save:
                engine.save()
                next_save = time.monotonic() + SAVE_EVERY_S
        engine.save()

    def _take_jobs(self, engine: Engine) -> bool:
        """Move new jobs into the engine, and wait for one if it is idle. False means stop."""
        while not (self._jobs and self._inbox.empty()):
            if (job := self._inbox.get()) is None:
                return False
            self._jobs[engine.submit(job.request)] = job
        return True

    def _step(self, engine: Engine) -> None:
        for seq in [seq for seq, job in self._jobs.items() if job.abandoned]:
            self._end(engine, seq, "abort")
        try:
            updates = engine.step()
        except Exception:
            log.exception("A step failed")
            for seq in list(self._jobs):
                self._end(engine, seq, "error")
            return
        for seq, update in updates:
            self._deliver(seq, update)

    def _end(self, engine: Engine, seq: Seq, reason: FinishReason) -> None:
        engine.cancel(seq)
        self._deliver(seq, Update([], "", 0, seq.timings, reason))

    def _deliver(self, seq: Seq, update: Update) -> None:
        job = self._jobs[seq]
        if update.tokens and not job.completion_tokens:
            self.metrics.first_token(len(job.request.prompt), update)
        self.metrics.observe(update)
        if update.finish_reason:
            self._unfinished.remove(self._jobs.pop(seq))
        job.deliver(update)
