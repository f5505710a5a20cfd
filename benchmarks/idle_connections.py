"""Whether /health and a chat are answered beside many idle connections, and how the log grows.

Usage: python benchmarks/idle_connections.py [CONNECTIONS]
"""

import resource
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from harness import Server, serving, tiny_model

HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9999\r\n\r\n"
OPENINGS = {"silent": b"", "half the headers": HEAD[:40], "half a body": HEAD + b"{"}


def measure(server: Server, count: int, opening: bytes) -> str:
    logged, statuses = server.log.stat().st_size, []
    with ExitStack() as sockets:
        for index in range(1, count + 1):
            connection = socket.create_connection(("127.0.0.1", server.port), 30)
            sockets.enter_context(connection).sendall(opening)
            if index % (count // 10) == 0:
                statuses.append(server.ask("/health")[0])
        statuses.append(server.ask("/v1/completions", {"prompt": "Hello"})[0])
        files = Path(f"/proc/{server.process.pid}/fd")
        held = len(list(files.iterdir()))
        time.sleep(2)
    time.sleep(1)
    return (
        f"{statuses.count(200)} of {len(statuses)} probes answered, {held} files open,"
        f" the log grew by {(server.log.stat().st_size - logged) / 1e3:.1f} KB"
    )


def main(count: str = "5000") -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with tiny_model() as model, serving(model, seconds=300) as server:
        for name, opening in OPENINGS.items():
            print(f"{count} connections, {name}: {measure(server, int(count), opening)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
