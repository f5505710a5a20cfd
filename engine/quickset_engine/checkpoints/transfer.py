"""Downloads one large file in parts, so that it is fast, stops at once and resumes.

The hub's own client gives each attempt a new temporary file, so it always starts again, and its
threads keep the process alive after Ctrl-C until their files are done.
"""

import hashlib
import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff, httpx

PART_BYTES, CONNECTIONS = 64 << 20, 8
ATTEMPTS, PAUSE_S = 5, 1.0  # in a row that bring no byte, and the pause after each


class NoRanges(Exception):
    """The server sends only whole files."""


@dataclass
class Transfer:
    """Each part grows in a file of its own, and is appended to the others when its turn comes.

    So the files' lengths are all the state that there is, and it survives a kill at any moment.
    """

    url: str
    target: Path
    size: int
    sha256: str | None
    advance: Callable[[int], None]  # is told of the bytes that are here, from any thread
    _stopped: threading.Event = field(default_factory=threading.Event)

    def run(self) -> None:
        """Make the target. The caller holds its lock."""
        joined = self.target.with_name(f"{self.target.name}.incomplete")
        with joined.open("a+b") as file:
            done = self.size if file.tell() == self.size else _whole_parts(file.tell(), self.size)
            file.truncate(done)
            self.advance(done)
            starts = deque(range(done, self.size, PART_BYTES))
            running = deque[Future[Path]]()
            try:
                while starts or running:
                    while starts and len(running) < CONNECTIONS:
                        running.append(self._start(starts.popleft()))
                    with (part := running.popleft().result()).open("rb") as source:
                        shutil.copyfileobj(source, file)
                    file.flush()
                    part.unlink()
            finally:
                self._stopped.set()
            file.seek(0)
            digest = self.sha256 and hashlib.file_digest(file, "sha256").hexdigest()
        if (digest, _length(joined)) != (self.sha256, self.size):
            self.discard()
            raise OSError("a file arrived with the wrong checksum or size. Try again")
        joined.replace(self.target)

    def head(self, path: Path, nbytes: int) -> None:
        """Write only the first bytes, to a file that has the whole size but takes no more room."""
        if _length(path) < self.size:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            self._append(path, 0, min(nbytes, self.size))
            os.truncate(path, self.size)

    def discard(self) -> None:
        """Delete what any attempt at this file left, the hub's own client's too."""
        for path in self.target.parent.glob(f"{self.target.name}.*incomplete"):
            path.unlink(missing_ok=True)

    def _start(self, start: int) -> Future[Path]:
        """Fetch a part on a daemon thread, which a stalled connection cannot keep alive."""
        future = Future[Path]()

        def work() -> None:
            try:
                future.set_result(self._fetch_part(start, min(start + PART_BYTES, self.size)))
            except Exception as error:  # `run` raises it
                future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return future

    def _fetch_part(self, start: int, end: int) -> Path:
        part = self.target.with_name(f"{self.target.name}.from-{start}.incomplete")
        self.advance(_length(part))
        failures = 0
        while (at := start + _length(part)) < end and not self._stopped.is_set():
            cause: Exception = OSError("the server sends less than the file's size")
            try:
                self._append(part, at, end)
            except httpx.TransportError as error:
                cause = error
            failures = 0 if start + _length(part) > at else failures + 1
            if failures == ATTEMPTS:
                raise cause
            time.sleep(PAUSE_S * bool(failures))
        return part

    def _append(self, part: Path, start: int, end: int) -> None:
        asked = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with http_stream_backoff(
            "GET",
            self.url,
            headers=build_hf_headers(headers=asked),  # a redirect to another host drops the token
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            retry_on_exceptions=(),
        ) as response:
            hf_raise_for_status(response)
            if response.status_code != 206 and end - start < self.size:
                raise NoRanges
            for chunk in response.iter_bytes():
                if self._stopped.is_set():
                    return
                with part.open("ab") as file:
                    file.write(chunk)
                self.advance(len(chunk))


def _length(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _whole_parts(length: int, size: int) -> int:
    """Return how much of the joined file to keep. A kill may have cut its last part short."""
    return length - length % PART_BYTES if length < size else 0
