"""An offered model as the registry sees it, whichever kind it is."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, Literal, Protocol, TypeVar

from ..http.errors import ApiError
from ..metrics import ModelMetrics
from .offers import Offer

State = Literal["unloaded", "loading", "loaded", "failed"]


class Work(Protocol):
    """A choice of a reply, or a batch for an encoder."""

    model: str
    abandoned: bool


class Unfinished:
    """All work that was submitted and has not ended. Whoever takes some out sends its last word."""

    def __init__(self) -> None:
        self.works: dict[Work, Work] = {}  # each with the first of its request
        self._lock = threading.Lock()

    @property
    def num_requests(self) -> int:
        with self._lock:
            return len(set(self.works.values()))

    def count(self, model: str) -> int:
        with self._lock:
            return sum(work.model == model for work in self.works)

    def add(self, request: Sequence[Work]) -> None:
        with self._lock:
            self.works |= dict.fromkeys(request, request[0])

    @contextmanager
    def holds(self, work: Work, ends: bool) -> Iterator[bool]:
        """Whether it is still here. Meanwhile no other thread can end it."""
        with self._lock:
            is_here = work in self.works
            if is_here and ends:
                del self.works[work]
            yield is_here


W = TypeVar("W", bound=Work)


class Resident(ABC, Generic[W]):
    """It lasts as long as the server; its weights come and go. Sizes are in bytes.

    Only the engine thread calls it, but for `fail`. Any thread may read its plain attributes.
    """

    grows = False  # a request of its takes more memory the longer it runs

    def __init__(self, offer: Offer, metrics: ModelMetrics) -> None:
        self.metrics = metrics
        self.offer = offer
        self.name = offer.name
        self.state: State = "unloaded"
        self.context: int | None = offer.context
        self.capacity: int | None = None  # of the context, that fits; known after a load
        self.used_at = 0.0
        self.weights = 0  # all that it holds while it is loaded, caches aside
        self.working = 0  # during a step. Steps take turns, so models share this memory

    @property
    @abstractmethod
    def is_busy(self) -> bool: ...

    @abstractmethod
    def plan(self) -> None:
        """Set `weights` and `working`, without reading any weight."""

    @abstractmethod
    def load(self) -> None: ...

    @abstractmethod
    def unload(self) -> None: ...

    @abstractmethod
    def add(self, request: Sequence[W]) -> None: ...

    @abstractmethod
    def step(self) -> None: ...

    @abstractmethod
    def fail(self, work: W, error: ApiError) -> None:
        """End it, unless it has ended."""

    # The rest concerns models that have caches.

    def reserved(self, request: Sequence[W] = ()) -> int:
        """The caches with which its requests, and this further one, are sure to end."""
        return 0

    @property
    def wanted(self) -> int:
        """The caches that its requests need for the next steps."""
        return 0

    @property
    def parked(self) -> int:
        return 0

    def allow(self, nbytes: int) -> int:
        """Limit its caches. Returns what they take, once parked ones have made way."""
        return 0

    def write_cache(self) -> bool:
        """Write one file of the disk cache. False if none was due."""
        return False

    def save(self, is_unloading: bool = False) -> None:
        """Keep what should outlast the server, or else its weights."""
        return
