"""The prefix store's second tier: a safetensors file for each block and snapshot.

Nothing here is trusted or needed. A file is checked as it is read, and any fault costs a prefill.
"""

import logging
import os
import shutil
import subprocess
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import cast

import mlx.core as mx
import numpy as np
from safetensors import SafetensorError, safe_open

from ..errors import one_line
from .blocks import Block, Entry, Snapshot
from .interface import Tensors

log = logging.getLogger(__name__)

FORMAT = "1"
SUFFIX = ".safetensors"
LABEL = "model.txt"
TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# Quickset can compute all of this again.\n"
RECOUNT_S = 10  # other servers write here too
SETTLED_S = 3  # a folder's time may count in steps of up to 2 s
ABANDONED_S = 600  # a partial file this old has lost its writer
DAMAGE = OSError, LookupError, OverflowError, RuntimeError, SafetensorError, TypeError, ValueError


def root_under(home: Path) -> Path:
    return home / "prefixes"


def stored_files(root: Path) -> dict[Path, os.stat_result]:
    """Of all models, whole or partial."""
    found = {}
    for path in (*root.glob(f"*/*{SUFFIX}"), *root.glob("*/*.partial")):
        with suppress(FileNotFoundError):
            found[path] = path.stat()
    return found


class Disk:
    """One set-up's folder. `limit` is for those of all models together."""

    def __init__(self, root: Path, setup_key: str, label: str, limit: int) -> None:
        self.limit = limit
        self.used = self.bytes_written = self.bytes_read = self.errors = 0
        self._folder = root / setup_key
        self._label = label
        self._counted_at = 0.0
        self._is_failing = False
        self._keys = frozenset[str]()
        self._listed_as_of: float | None = None
        with suppress(OSError):
            self._trim()

    def keys(self) -> frozenset[str]:
        """The folder is listed again only if a file may have come or gone."""
        try:
            now, changed_at = time.time(), self._folder.stat().st_mtime
            if changed_at == self._listed_as_of:
                return self._keys
            names = [entry.name for entry in os.scandir(self._folder)]
        except OSError:
            return frozenset()
        self._keys = frozenset(name.removesuffix(SUFFIX) for name in names if name.endswith(SUFFIX))
        self._listed_as_of = changed_at if now > changed_at + SETTLED_S else None
        return self._keys

    def describe(self, key: str) -> Entry | None:
        """An entry without its tensors, from its file's header."""
        try:
            with safe_open(path := self._path(key), "numpy") as file:
                entry = _parse(key, file.metadata())
            entry.file_bytes = path.stat().st_size
        except DAMAGE as error:
            self._reject(key, error)
            return None
        return entry

    def read(self, entry: Entry) -> Tensors | None:
        try:
            loaded = mx.load(str(self._path(entry.key)), return_metadata=True)
            tensors, notes = cast(tuple[Tensors, dict[str, str]], loaded)
            mx.eval(tensors)
            _parse(entry.key, notes)
            if notes["checksum"] != self._checksum(entry, tensors):
                raise ValueError("its checksum is wrong")
        except DAMAGE as error:
            self._reject(entry.key, error)
            return None
        self.bytes_read += entry.file_bytes
        return tensors

    def write(self, entry: Entry, tensors: Tensors, used_at: int) -> None:
        """A file gets its name only once it is whole."""
        notes = _notes(entry) | {"checksum": self._checksum(entry, tensors)}
        try:
            self._make_folder()
            with NamedTemporaryFile(dir=self._folder, suffix=".partial", delete=False) as file:
                try:
                    mx.save_safetensors(file.file, tensors, notes)  # type: ignore[arg-type]
                    file.flush()
                    size = file.tell()
                    Path(file.name).replace(self._path(entry.key))
                finally:
                    Path(file.name).unlink(missing_ok=True)
            entry.file_bytes = size
            self.touch([entry], used_at)
            self.used += size
            self.bytes_written += size
            if self.used > self.limit or time.monotonic() > self._counted_at + RECOUNT_S:
                self._trim()
        except (OSError, RuntimeError) as error:
            self.errors += 1
            if not self._is_failing:
                log.warning("Cannot write to the disk cache: %s", one_line(error))
            self._is_failing = True
        else:
            self._is_failing = False

    def touch(self, entries: Sequence[Entry], now_ns: int) -> None:
        """A file's time is that of its last use. An opening is a little newer than what follows."""
        for entry in entries:
            position = entry.start if isinstance(entry, Block) else cast(Snapshot, entry).length
            with suppress(OSError):
                os.utime(self._path(entry.key), ns=(now_ns - position,) * 2)

    def _trim(self) -> None:
        """Delete the least recently used files of any model, with a margin so that it is rare."""
        files = stored_files(self._folder.parent)
        self.used, self._counted_at = sum(s.st_size for s in files.values()), time.monotonic()
        goal = 0.9 * self.limit if self.used > self.limit else self.limit
        for path, stat in sorted(files.items(), key=lambda item: item[1].st_mtime_ns):
            is_abandoned = path.suffix != SUFFIX and stat.st_mtime < time.time() - ABANDONED_S
            if self.used > goal or is_abandoned:
                path.unlink(missing_ok=True)
                self.used -= stat.st_size

    def _make_folder(self) -> None:
        root = self._folder.parent
        if not (tag := root / "CACHEDIR.TAG").exists():
            root.mkdir(0o700, parents=True, exist_ok=True)
            tag.touch(0o600)
            tag.write_text(TAG)
            if tmutil := shutil.which("tmutil"):  # Time Machine does not read the tag
                subprocess.run([tmutil, "addexclusion", root], capture_output=True, check=False)
        if not (label := self._folder / LABEL).exists():
            self._folder.mkdir(0o700, exist_ok=True)
            label.touch(0o600)
            label.write_text(self._label, encoding="utf-8", errors="replace")

    def _checksum(self, entry: Entry, tensors: Tensors) -> str:
        """It covers the file's place too, so that one from elsewhere fails."""
        total = zlib.crc32(f"{FORMAT} {self._folder.name} {entry.key}".encode())
        for name, array in sorted(tensors.items()):
            total = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), total)
            total = zlib.crc32(memoryview(array), total)  # type: ignore[arg-type]
        return str(total)

    def _reject(self, key: str, error: Exception) -> None:
        with suppress(OSError):
            if (path := self._path(key)).exists():  # else it was evicted, which is no fault
                self.errors += 1
                log.warning("Discarding %s: %s", path, one_line(error))
                path.unlink()

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}{SUFFIX}"


def _notes(entry: Entry) -> dict[str, str]:
    if isinstance(entry, Snapshot):
        facts = {"length": entry.length, "ends_reply": int(entry.ends_reply)}
        return {"format": FORMAT} | {name: str(value) for name, value in facts.items()}
    assert isinstance(entry, Block)
    tokens = " ".join(map(str, entry.tokens))
    return {"format": FORMAT, "parent": entry.parent, "start": str(entry.start), "tokens": tokens}


def _parse(key: str, notes: dict[str, str]) -> Entry:
    if notes["format"] != FORMAT:
        raise ValueError("it is of another format")
    if "length" in notes:
        return Snapshot(key=key, length=int(notes["length"]), ends_reply=notes["ends_reply"] == "1")
    tokens = np.array(notes["tokens"].split(), np.int64)
    block = Block(parent=notes["parent"], start=int(notes["start"]), tokens=tokens)
    if block.key != key:
        raise ValueError("its header does not match its name")
    return block
