"""Rank 0 leads the pipeline. It alone decides, and the others do as its commands say."""

import itertools
import threading
import time
from contextlib import suppress
from typing import Any

from ..backends import machine
from ..cache import Tensors
from .link import WATCH_EVERY_S, Link, Message, PipelineError

BEATS = 4  # within the stall timeout, while there is no pass
LAST_TRIP_S = 3.0


class Leader:
    """Commands wait for the next pass and travel with it, so that a round takes one trip."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.trips = 0  # with a pass
        self.ids = itertools.count()  # for caches, blocks and snapshots
        self._commands: list[list[Any]] = []
        self._freed: list[int] = []
        self._stall_s: float | None = None
        self._last_trip = time.monotonic()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._keeper: threading.Thread | None = None

    def tell(self, *command: Any, before_frees: bool = False) -> None:
        """Queue a call of the method of `Follower` that has this name."""
        if not before_frees:
            self._tell_frees()
        self._commands.append(list(command))

    def free(self, name: int) -> None:
        """Have the others drop a cache or a block. The garbage collector calls it, anywhere."""
        self._freed.append(name)

    def run_pass(self, fields: dict[str, Any], hidden: Tensors) -> Tensors:
        self._tell_frees()
        commands, self._commands = self._commands, []
        self.trips += 1
        return self.trip(Message({"kind": "pass", "commands": commands, **fields}, hidden)).arrays

    def trip(self, message: Message) -> Message:
        with self._lock, self.link.within(self._stall_s):
            message.fields["stall_s"] = self._stall_s
            self.link.send(message)
            reply = self.link.receive()
            self._last_trip = time.monotonic()
        if reply.fields["kind"] == "fault":
            raise self.link.fail(reply.fields["cause"])
        return reply

    def watch(self, stall_s: float) -> None:
        """Limit a trip to so many seconds from now on, and try an idle pipeline now and then."""
        self._stall_s = stall_s
        self._keeper = threading.Thread(target=self._keep, args=(stall_s,), daemon=True)
        self._keeper.start()

    def close(self, cause: str | None = None) -> None:
        """Have the other ranks exit: with an error, if there is a cause."""
        self._closed.set()
        if self._keeper:
            self._keeper.join()
        self._stall_s = LAST_TRIP_S
        with suppress(PipelineError):
            self.trip(Message({"kind": "fault", "cause": cause} if cause else {"kind": "stop"}))
        self.link.fail("the pipeline is closed")

    def _tell_frees(self) -> None:
        while self._freed:
            self._commands.append(["free", self._freed.pop()])

    def _keep(self, stall_s: float) -> None:
        """Send heartbeats, from the one other thread that uses MLX."""
        try:
            self.trip(Message({"kind": "beat"}))
            while not self._closed.wait(WATCH_EVERY_S):
                with self._lock:
                    self.link.check()
                if time.monotonic() > self._last_trip + stall_s / BEATS:
                    self.trip(Message({"kind": "beat"}))
        except PipelineError:
            return  # `link.fault` tells
        finally:
            machine.release_thread()
