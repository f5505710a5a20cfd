"""A server's life: take the port, load the model, serve, drain, save."""

import gc
import logging
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import uvicorn

from quickset_engine import Engine

from .app import create_app
from .config import Config
from .http.access import is_loopback
from .runtime.worker import Worker

log = logging.getLogger(__name__)


class StartError(Exception):
    """The server cannot start. The message says why, in one line."""


def serve(config: Config) -> None:
    # uvicorn raises the signal again once it has drained. Leaving by exception saves the budget.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # Bind first, so that a busy port shows at once; listen last, so that no client waits on a load.
    with _naming_the_address(config):
        family, kind, _, _, address = socket.getaddrinfo(
            config.host, config.port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if not (is_loopback(str(address[0])) or config.api_key or config.allow_unauthenticated):
            raise StartError(
                f"anyone who can reach {config.host} could use the model: set --api-key,"
                " or accept that with --allow-unauthenticated"
            )
        listener.bind(address)

    # Or each full collection walks all that was imported, in mid-round. A model stays collectable.
    gc.freeze()
    log.info("Loading %s", config.model)
    worker = Worker(partial(Engine, config.model, config.engine), config)
    try:
        server = Server(worker, config)
        with _naming_the_address(config):
            listener.listen()
        host = f"[{config.host}]" if ":" in config.host else config.host
        info = worker.info
        log.info("Drafter: %s. Kernels: %s. Context: %d.", info.drafter, info.kernels, info.context)
        log.info("Serving %s at http://%s:%d/v1", info.name, host, listener.getsockname()[1])
        server.run([listener])
    finally:
        worker.stop()


class Server(uvicorn.Server):
    def __init__(self, worker: Worker, config: Config) -> None:
        settings = uvicorn.Config(
            create_app(worker, config),
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=round(config.drain_s) + 2,
        )
        super().__init__(settings)
        self._worker = worker

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._worker.drain()
        await super().shutdown(sockets)


@contextmanager
def _naming_the_address(config: Config) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise StartError(
            f"cannot listen on {config.host} port {config.port}: {cause}; see --host and --port"
        ) from error
