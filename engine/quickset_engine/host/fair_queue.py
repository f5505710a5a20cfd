"""Decides which jobs the engine gets, so that requests take turns however many jobs they have."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..request import Request
from .served import Job


@dataclass(eq=False)
class Share:
    """The jobs of one request."""

    held: deque[Job[Request]]
    is_large: bool  # it has more jobs than the batch has places
    released: int = 0  # and not finished


class FairQueue:
    """Every request has a job in the engine, which serves them first come, first served.

    A request's other jobs only fill places in the batch that nobody is waiting for. A large request
    leaves the last one free, so that a newcomer need not wait for a reply to end.
    """

    def __init__(self, max_batch: int) -> None:
        self._max_batch = max_batch
        self._holding: list[Share] = []
        self._released: dict[Job[Request], Share] = {}

    def add(self, jobs: Sequence[Job[Request]]) -> None:
        self._holding.append(Share(deque(jobs), len(jobs) > self._max_batch))

    def finish(self, job: Job[Request]) -> None:
        self._released.pop(job).released -= 1

    def release(self) -> Iterator[Job[Request]]:
        """Yield the jobs whose turn has come. Abandoned ones need no place, and come at once."""
        while due := [share for share in self._holding if self._is_due(share)]:
            share = min(due, key=lambda share: share.released)
            self._released[job := share.held.popleft()] = share
            share.released += 1
            if not share.held:
                self._holding.remove(share)
            yield job

    def _is_due(self, share: Share) -> bool:
        has_place = len(self._released) < self._max_batch - share.is_large
        return has_place or not share.released or share.held[0].abandoned
