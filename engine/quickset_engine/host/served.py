"""A served model as the host sees it, whichever kind it is, and the jobs that it runs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from ..checkpoints import open_checkpoint
from ..checkpoints.summary import Summary
from ..errors import LoadError, one_line
from ..options import Options
from ..request import ModelInfo, Timings, Update
from ..sampling.output import FinishReason

Kind = Literal["language", "embedding", "rerank"]
State = Literal["unloaded", "loading", "loaded", "failed"]
Work = TypeVar("Work")


@dataclass(eq=False)
class Job(Generic[Work]):
    """One choice of a reply, or one batch for an encoder. A client's request is a list of jobs."""

    model: str
    request: Work
    abandoned: bool = False  # any thread may set it, and the job then ends at its next step
    result: Any = None  # an encoder's, once the job has ended with "stop"

    def end(self, reason: FinishReason, error: Exception | None = None) -> tuple[Any, Update]:
        """Return this job with a last update that has no tokens."""
        return self, Update([], "", 0, Timings(), reason, error=error)


Updates = list[tuple[Job[Any], Update]]


class ServedModel(ABC, Generic[Work]):
    """A model that requests may name. It lasts as long as the host, and its weights come and go.

    Only the host's thread calls its methods, and any thread may read its plain attributes. Sizes
    are in bytes.
    """

    info: ModelInfo
    can_unload = True
    tend_every_s = math.inf  # the longest that the host may leave between two calls of `tend`

    def __init__(self, name: str, source: str, path: Path, kind: Kind, options: Options) -> None:
        self.name, self.kind, self.options = name, kind, options
        self.source, self.path = source, path  # as a user names it, and its folder or GGUF file
        self.aliases = [name, source]
        self.state: State = "unloaded"
        self.context: int | None = None
        self.capacity: int | None = None  # of the context, that fits; known after a load
        self.weights = 0  # all that it holds while it is loaded, caches aside
        self.working = 0  # during a step. Steps take turns, so models share this memory
        self.keep_alive_s: float | None = None  # in the place of the host's, until it is unloaded
        self.used_at = self.load_seconds = 0.0
        self.loads = self.load_failures = 0

    @cached_property
    def summary(self) -> Summary:
        return Summary.of(open_checkpoint(str(self.path)))

    @property
    def sees(self) -> bool:
        return False

    @property
    @abstractmethod
    def is_busy(self) -> bool: ...

    @property
    @abstractmethod
    def num_running(self) -> int: ...

    @abstractmethod
    def plan(self) -> None:
        """Set `weights` and `working`, without reading any weight."""

    @abstractmethod
    def load(self) -> None: ...

    @abstractmethod
    def unload(self) -> None: ...

    @abstractmethod
    def add(self, request: Sequence[Job[Work]]) -> None: ...

    @abstractmethod
    def step(self) -> Updates: ...

    def tend(self) -> None:
        """Do what a loaded model needs even while it has no request."""

    def failure(self, cause: Exception) -> LoadError:
        """Count a failed load, and return the error for the requests that waited for it."""
        self.state = "failed"
        self.load_failures += 1
        return LoadError(f"{self.name} could not be loaded: {one_line(cause)}")
