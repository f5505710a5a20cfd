"""The prefix store's second tier: sealed files, each of which is found and opened by its secret.

Nothing here is trusted or needed. A file is checked as it is read, and any fault costs a prefill.
The folder is never listed for a request, since a name says nothing without its secret.
"""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..errors import one_line
from . import seal
from .folders import SEALED, Quota, prepare, writing
from .interface import Tensors
from .seal import Notes

log = logging.getLogger(__name__)


class Stored(NamedTuple):
    notes: Notes
    nbytes: int
    tensors: Tensors  # empty unless they were asked for


class Disk:
    """One set-up's folder. `limit` is for those of all models together."""

    def __init__(self, folder: Path, label: str, limit: int) -> None:
        self.limit = limit
        self.bytes_written = self.bytes_read = self.errors = 0
        self.quota = Quota(folder.parent, limit)
        self._folder = folder
        self._setup = (
            folder.name.encode()
        )  # part of each secret, so that a file from elsewhere fails
        self._label = label
        self._is_failing = False
        self._rejected: set[bytes] = set()  # on a disk that does not let them be deleted

    @property
    def used(self) -> int:
        return self.quota.used

    def read(self, secret: bytes, with_tensors: bool = False) -> Stored | None:
        if secret in self._rejected or not os.access(path := self._path(secret), os.F_OK):
            return None
        try:
            with Path(path).open("rb") as file:
                reader = seal.Reader(file, secret + self._setup)
                tensors = reader.tensors() if with_tensors else {}
                size = os.fstat(file.fileno()).st_size
        except FileNotFoundError:  # it was evicted just now, which is no fault
            return None
        except (OSError, ValueError) as error:
            self.errors += 1
            log.warning("Discarding %s: %s", path, one_line(error))
            self.remove(secret)
            return None
        self.bytes_read += size if with_tensors else 0
        return Stored(reader.header.notes, size, tensors)

    def write(self, secret: bytes, notes: Notes, tensors: Tensors, used_at: int) -> None:
        try:
            prepare(self._folder, self._label)
            with writing(Path(self._path(secret))) as file:
                seal.write(file, secret + self._setup, notes, tensors)
                size = file.tell()
        except (OSError, OverflowError, RuntimeError) as error:
            self.errors += 1
            if not self._is_failing:
                log.warning("Cannot write to the disk cache: %s", one_line(error))
            self._is_failing = True
            return
        self._is_failing = False
        self._rejected.discard(secret)
        self.touch(secret, used_at)
        self.bytes_written += size
        self.quota.add(size)

    def touch(self, secret: bytes, used_at: int) -> None:
        """Set a file's time, in nanoseconds, to that of its last use."""
        with suppress(OSError):
            os.utime(self._path(secret), ns=(used_at, used_at))

    def remove(self, secret: bytes) -> None:
        try:
            Path(self._path(secret)).unlink(missing_ok=True)
        except OSError:
            self._rejected.add(secret)

    def _path(self, secret: bytes) -> str:
        """Return a string, because a look-up tries hundreds and a `Path` is slow to make."""
        return f"{self._folder}/{seal.name_for(secret + self._setup)}{SEALED}"
