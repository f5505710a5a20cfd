"""Carries messages from each rank to the next, over `mx.distributed`."""

import json
import math
import select
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np

from ..cache import Tensors
from .seal import Seal, new_nonce

WATCH_EVERY_S = 0.25
PROOF_S = 60.0  # for all ranks to join and prove the secret, once both neighbours have connected


class PipelineError(RuntimeError):
    """A rank has died, hung or failed. The pipeline cannot be used again."""


@dataclass
class Message:
    """A message holds JSON and arrays, and so nothing that a receiver would run."""

    fields: dict[str, Any]
    arrays: Tensors = field(default_factory=dict)

    def encode(self) -> bytes:
        kinds = [(name, a.shape, str(a.dtype).split(".")[-1]) for name, a in self.arrays.items()]
        text = json.dumps([self.fields, kinds]).encode()
        data = [np.asarray(array.flatten().view(mx.uint8)) for array in self.arrays.values()]
        return b"".join([text, b"\n", *(part.data for part in data)])

    @classmethod
    def decode(cls, encoded: bytes) -> "Message":
        text, _, data = encoded.partition(b"\n")
        (fields, kinds), arrays, start = json.loads(text), {}, 0
        for name, shape, kind in kinds:
            dtype = getattr(mx, kind)
            size = math.prod(shape) * dtype.size
            raw = mx.array(np.frombuffer(data, np.uint8, size, start))
            arrays[name], start = raw.view(dtype).reshape(shape), start + size
        return cls(fields, arrays)


class Link:
    """MLX's receive spins on a core until its data comes, and neither it nor a send ever gives up.

    So a rank sleeps on MLX's `sockets` until there is something to receive, and shuts them to end a
    transfer that is overdue. Only MLX reads from them or writes to them.
    """

    def __init__(
        self, group: mx.distributed.Group, sockets: list[socket.socket], secret: str
    ) -> None:
        """Raise `PipelineError` unless every rank proves that it has the same secret."""
        self.rank, self.size = group.rank(), group.size()
        self.fault: str | None = None  # why it is broken
        self._group, self._sockets = group, sockets
        self._left, self._right = (self.rank - 1) % self.size, (self.rank + 1) % self.size
        self._deadline: tuple[float, float] | None = None  # and the seconds that led to it
        threading.Thread(target=self._watch, daemon=True).start()
        with self.within(PROOF_S):
            self._seal = Seal(secret, self._gather(new_nonce()), self.rank)
            strangers = self._seal.strangers(self._gather(self._seal.proof(self.rank)))
        if strangers:
            raise PipelineError(
                f"rank {strangers[0]} does not have the key that rank {self.rank} has"
            )

    def send(self, message: Message) -> None:
        with self._talking_to(self._right):
            body = _array(self._seal.close(message.encode()))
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
        if (encoded := self._seal.open(np.asarray(body).tobytes())) is None:
            raise self.fail(f"a message from rank {self._left} was altered on its way")
        return Message.decode(encoded)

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

    def _gather(self, own: bytes) -> list[bytes]:
        """Return each rank's bytes. Their number is fixed, so a stranger decides nothing."""
        with self._talking_to(self._left):
            rows = mx.distributed.all_gather(_array(own)[None], group=self._group)
            mx.eval(rows)
        return [row.tobytes() for row in np.asarray(rows)]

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


def _array(data: bytes) -> mx.array:
    return mx.array(np.frombuffer(data, np.uint8))


def _peek(connection: socket.socket) -> bytes | None:
    """Return the next byte and leave it there: empty at the end, or None if none has come."""
    try:
        return connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return None
    except OSError:
        return b""
