"""Carries messages from each rank to the next, over `mx.distributed`."""

import json
import logging
import math
import os
import select
import socket
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ..cache import Tensors
from ..errors import LoadError, one_line

log = logging.getLogger(__name__)

WATCH_EVERY_S = 0.25
RDMA = "MLX_IBV_DEVICES"  # which `mlx.launch` sets for MLX's Thunderbolt back end


class PipelineError(RuntimeError):
    """A rank has died, hung or failed. The pipeline cannot be used again."""


@dataclass
class Message:
    """A message holds JSON and arrays, and so nothing that a receiver would run."""

    fields: dict[str, Any]
    arrays: Tensors = field(default_factory=dict)

    def encode(self) -> mx.array:
        kinds = [(name, a.shape, str(a.dtype).split(".")[-1]) for name, a in self.arrays.items()]
        text = json.dumps([self.fields, kinds]).encode()
        data = [np.asarray(array.flatten().view(mx.uint8)) for array in self.arrays.values()]
        return mx.array(np.concatenate([np.frombuffer(text + b"\n", np.uint8), *data]))

    @classmethod
    def decode(cls, encoded: mx.array) -> "Message":
        text, _, data = bytes(memoryview(encoded)).partition(b"\n")  # type: ignore[arg-type]
        (fields, kinds), arrays, start = json.loads(text), {}, 0
        for name, shape, kind in kinds:
            dtype = getattr(mx, kind)
            size = math.prod(shape) * dtype.size
            raw = mx.array(np.frombuffer(data, np.uint8, size, start))
            arrays[name], start = raw.view(dtype).reshape(shape), start + size
        return cls(fields, arrays)


def is_launched() -> bool:
    """Say whether this process is one of several ranks. For one host, `mlx.launch` names none."""
    if not (hostfile := os.environ.get("MLX_HOSTFILE")):
        return RDMA in os.environ
    try:
        return len(json.loads(Path(hostfile).read_bytes().strip() or "[]")) > 1
    except (OSError, ValueError, TypeError) as error:
        raise LoadError(f"cannot read MLX_HOSTFILE, {hostfile}: {one_line(error)}") from error


def join() -> "Link":
    """Wait for the other ranks. No other thread may be opening sockets meanwhile."""
    log.info("Rank %s is waiting for the others", os.environ.get("MLX_RANK", "?"))
    before, is_rdma = _connections(), RDMA in os.environ
    try:
        group = mx.distributed.init(strict=True, backend="jaccl" if is_rdma else "ring")
    except (RuntimeError, ValueError) as error:
        raise LoadError(f"cannot join the other ranks: {one_line(error)}") from error
    carriers = set() if is_rdma else _connections() - before
    return Link(group, [socket.socket(fileno=os.dup(fd)) for fd in carriers])


def _connections() -> set[int]:
    """Return the descriptors of connected sockets. MLX leaves its failed attempts open."""
    found = set()
    for fd in [int(path.name) for path in Path("/dev/fd").iterdir()]:
        with suppress(OSError):
            if stat.S_ISSOCK(os.fstat(fd).st_mode):
                with socket.socket(fileno=os.dup(fd)) as connection:
                    connection.getpeername()
                found.add(fd)
    return found


class Link:
    """MLX's receive spins on a core until its data comes, and neither it nor a send ever gives up.

    So a rank sleeps on MLX's `sockets` until there is something to receive, and shuts them to end a
    transfer that is overdue. Only MLX reads from them or writes to them.
    """

    def __init__(self, group: mx.distributed.Group, sockets: list[socket.socket]) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.fault: str | None = None  # why it is broken
        self._group, self._sockets = group, sockets
        self._left, self._right = (self.rank - 1) % self.size, (self.rank + 1) % self.size
        self._deadline: tuple[float, float] | None = None  # and the seconds that led to it
        threading.Thread(target=self._watch, daemon=True).start()

    def send(self, message: Message) -> None:
        body = message.encode()
        with self._talking_to(self._right):
            for array in mx.array([body.size], mx.int64), body:
                mx.eval(mx.distributed.send(array, self._right, group=self._group))

    def receive(self) -> Message:
        with self._talking_to(self._left):
            if self._sockets:
                select.select(self._sockets, [], [])
                self.check()
            size = mx.distributed.recv((1,), mx.int64, self._left, group=self._group).item()
            body = mx.distributed.recv((size,), mx.uint8, self._left, group=self._group)  # type: ignore[arg-type]
            mx.eval(body)
        return Message.decode(body)

    def check(self) -> None:
        """Raise `PipelineError` if a neighbour has gone, and has left nothing to receive."""
        peeked = [_peek(connection) for connection in self._sockets]
        if b"" in peeked and not any(peeked):
            neighbours = " or ".join(map(str, sorted({self._left, self._right})))
            raise self.fail(f"the connection to rank {neighbours} was lost")

    def fail(self, cause: str) -> PipelineError:
        """Break the link, so that the other ranks end too. The first cause stands."""
        self.fault = self.fault or cause
        for connection in self._sockets:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        return PipelineError(self.fault)

    @contextmanager
    def within(self, seconds: float | None) -> Iterator[None]:
        self._deadline = (time.monotonic() + seconds, seconds) if seconds else None
        try:
            yield
        finally:
            self._deadline = None

    @contextmanager
    def _talking_to(self, rank: int) -> Iterator[None]:
        if self.fault:
            raise PipelineError(self.fault)
        try:
            yield
        except RuntimeError as error:
            raise self.fail(f"the connection to rank {rank} was lost") from error

    def _watch(self) -> None:
        while not self.fault:
            time.sleep(WATCH_EVERY_S)
            if (deadline := self._deadline) and time.monotonic() > deadline[0]:
                self.fail(f"nothing came from rank {self._left} for {deadline[1]:g} s")


def _peek(connection: socket.socket) -> bytes | None:
    """Return the next byte and leave it there: empty at the end, or None if none has come."""
    try:
        return connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return None
    except OSError:
        return b""
