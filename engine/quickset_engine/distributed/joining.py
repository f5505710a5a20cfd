"""Finds the other ranks from the variables that `mlx.launch` sets, and connects to them."""

import json
import logging
import os
import socket
import stat
from contextlib import suppress
from pathlib import Path

import mlx.core as mx

from ..errors import LoadError, one_line
from .link import Link

log = logging.getLogger(__name__)

RDMA = "MLX_IBV_DEVICES"  # which `mlx.launch` sets for MLX's Thunderbolt back end


def is_launched() -> bool:
    """Say whether this process is one of several ranks. For one host, `mlx.launch` names none."""
    return len(_hostfile()) > 1 if os.environ.get("MLX_HOSTFILE") else RDMA in os.environ


def addresses() -> list[str]:
    """Return each host and port on which a rank will wait for another."""
    if RDMA in os.environ:
        return [os.environ.get("MLX_JACCL_COORDINATOR", "RDMA")]
    return [address for rank in _hostfile() for address in rank]


def join(secret: str = "") -> Link:
    """Wait for the other ranks, which must have the same secret.

    No other thread may be opening sockets meanwhile.
    """
    log.info("Rank %s is waiting for the others", os.environ.get("MLX_RANK", "?"))
    before, is_rdma = _connections(), RDMA in os.environ
    try:
        group = mx.distributed.init(strict=True, backend="jaccl" if is_rdma else "ring")
        carriers = set() if is_rdma else _connections() - before
        return Link(group, [socket.socket(fileno=os.dup(fd)) for fd in carriers], secret)
    except (RuntimeError, ValueError) as error:
        raise LoadError(f"cannot join the other ranks: {one_line(error)}") from error


def _hostfile() -> list[list[str]]:
    path = os.environ.get("MLX_HOSTFILE", "")
    try:
        ranks = json.loads(Path(path).read_bytes().strip() or "[]")
        return [list(map(str, rank)) for rank in ranks]
    except (OSError, ValueError, TypeError) as error:
        raise LoadError(f"cannot read MLX_HOSTFILE, {path}: {one_line(error)}") from error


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
