"""Rank 0 leads the pipeline. It alone decides, and the others do as its commands say."""

import itertools
import time
from contextlib import suppress
from typing import Any

from ..cache import Tensors
from .link import Link, Message, PipelineError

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
        with self.link.within(self._stall_s):
            message.fields["stall_s"] = self._stall_s
            self.link.send(message)
            reply = self.link.receive()
            self._last_trip = time.monotonic()
        if reply.fields["kind"] == "fault":
            raise self.link.fail(reply.fields["cause"])
        return reply

    def watch(self, stall_s: float) -> None:
        """Limit a trip to so many seconds from now on, and tell the other ranks."""
        self._stall_s = stall_s
        self.trip(Message({"kind": "beat"}))

    def keep_alive(self) -> None:
        """Look for a lost rank, and send a heartbeat if one is due. `link.fault` has the result."""
        with suppress(PipelineError):
            self.link.check()
            if self._stall_s and time.monotonic() > self._last_trip + self._stall_s / BEATS:
                self.trip(Message({"kind": "beat"}))

    def close(self, cause: str | None = None) -> None:
        """Have the other ranks exit: with an error, if there is a cause. It acts only once."""
        if self.link.fault:
            return
        self._stall_s = LAST_TRIP_S
        with suppress(PipelineError):
            self.trip(Message({"kind": "fault", "cause": cause} if cause else {"kind": "stop"}))
        self.link.fail(cause or "the pipeline is closed")

    def _tell_frees(self) -> None:
        while self._freed:
            self._commands.append(["free", self._freed.pop()])
