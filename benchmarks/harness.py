"""A server on loopback for the stress benchmarks, which is killed past its caps. Linux only."""

import http.client
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

TESTS = Path(__file__).parent.parent / "tests"
MAX_RESIDENT_MB = 3000
CHAT = "/v1/chat/completions"


@contextmanager
def tiny_model(family: str = "llama", **changes: Any) -> Iterator[str]:
    """A child writes it, since importing mlx-lm lowers the limit on open files for good."""
    with tempfile.TemporaryDirectory() as folder:
        script = f"import tiny; tiny.write_model({folder!r}, {family!r}, **{changes!r})"
        subprocess.run([sys.executable, "-c", script], cwd=TESTS, check=True)
        yield folder


class Server:
    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self.process, self.log, self.port = process, log, 0

    def connect(self, timeout: float = 60) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=timeout)

    def ask(self, path: str, body: Any = None) -> tuple[int, bytes]:
        return ask(self.connect(), path, body)

    def metric(self, name: str) -> float:
        text = self.ask("/metrics")[1].decode()
        series = f"quickset_{name}(?:{{model=[^}}]*}})?"  # with a label, the default model's
        return float(re.findall(rf"(?m)^{series} (\S+)$", text)[0])

    def megabytes(self, field: str = "VmRSS") -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return sum(map(int, re.findall(rf"{field}:\s*(\d+)", status))) * 1024 / 1e6

    def reset_peak(self) -> None:
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")


def ask(connection: http.client.HTTPConnection, path: str, body: Any = None) -> tuple[int, bytes]:
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data)
    reply = connection.getresponse()
    return reply.status, reply.read()


@contextmanager
def serving(model: str, *flags: str, seconds: float) -> Iterator[Server]:
    command = [sys.executable, "-m", "quickset_server", "serve", "--model", model, "--port", "0"]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([*command, *flags], stderr=log) as process,
    ):
        server, ended = Server(process, Path(log.name)), threading.Event()
        guard = threading.Thread(target=_guard, args=(server, time.monotonic() + seconds, ended))
        guard.start()
        try:
            while not (address := re.search(r"at http://\S+:(\d+)/v1", server.log.read_text())):
                if process.poll() is not None:
                    sys.exit(server.log.read_text())
                time.sleep(0.2)
            server.port = int(address[1])
            yield server
        finally:
            ended.set()
            guard.join()
            process.kill()


def _guard(server: Server, deadline: float, ended: threading.Event) -> None:
    while not ended.wait(0.1) and server.process.poll() is None:
        if time.monotonic() > deadline or server.megabytes() > MAX_RESIDENT_MB:
            print("The server has passed its cap on time or memory, and is killed")
            server.process.kill()
