"""The disk cache's folders, one for each set-up, and the limit on all of them together."""

import logging
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import BinaryIO, cast

from ..backends import machine
from ..errors import one_line
from .seal import FORMAT

log = logging.getLogger(__name__)

SEALED, PARTIAL = ".sealed", ".partial"
LABEL, WEIGHTS = "model.txt", "weights"
TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# Quickset can compute all of this again.\n"
FOLDER = re.compile(r"(\d+-[0-9a-f]{16}-)?[0-9a-f]{16}")  # format 1 had only the last part
RECOUNT_S = 10  # other servers write here too
ABANDONED_S = 600  # a partial file this old has lost its writer
COUNTS_PER_STEP, DELETIONS_PER_STEP = 256, 8


def root_under(home: Path) -> Path:
    return home / "prefixes"


def folder_for(home: Path, setup_key: str) -> Path:
    return root_under(home) / f"{FORMAT}-{machine.build()}-{setup_key}"


def folders(root: Path) -> list[Path]:
    """List the folders that Quickset made, in any format."""
    return [path for path in root.glob("*/") if FOLDER.fullmatch(path.name)]


def stored_files(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the paths of a folder's blocks, snapshots or packed weights, whole or partial."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if entry.name != LABEL:
                    yield entry.path, entry.stat()


def remove(folder: Path) -> None:
    """Delete a folder, although a server may be adding files to it or deleting some."""
    shutil.rmtree(folder, ignore_errors=True)
    for path, _ in stored_files(folder):  # what is left was added since, or raises the cause
        Path(path).unlink(missing_ok=True)


def remove_stale(home: Path) -> None:
    """Delete what another format or another build of the engine wrote, and this one cannot use."""
    for folder in folders(root_under(home)):
        if not folder.name.startswith(folder_for(home, "").name):
            log.info("Deleting %s, which another version of Quickset wrote", folder)
            try:
                remove(folder)
            except OSError as error:
                log.warning("Cannot delete %s: %s", folder, one_line(error))


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that only its owner can read, and that gets its name only once it is whole."""
    file = NamedTemporaryFile(dir=path.parent, suffix=PARTIAL, delete=False)  # noqa: SIM115
    try:
        with file:
            yield cast(BinaryIO, file)
        Path(file.name).replace(path)
    finally:
        Path(file.name).unlink(missing_ok=True)


def prepare(folder: Path, label: str) -> None:
    """Make a folder that names its model, in a root that stays out of backups."""
    for needed in folder.parent, folder:
        needed.mkdir(0o700, parents=True, exist_ok=True)
    is_new = _ensure(folder.parent / "CACHEDIR.TAG", TAG)
    if is_new and (tmutil := shutil.which("tmutil")):  # Time Machine does not read the tag
        subprocess.run([tmutil, "addexclusion", folder.parent], capture_output=True, check=False)
    _ensure(folder / LABEL, label)


def _ensure(path: Path, text: str) -> bool:
    """Write a file that is missing or empty. Return whether it was."""
    if path.exists() and path.stat().st_size:
        return False
    with writing(path) as file:
        file.write(text.encode(errors="replace"))
    return True


class Quota:
    """Holds the files of all models to a limit, by deleting the least recently used.

    There can be tens of thousands, so they are counted and deleted in short steps.
    """

    def __init__(self, root: Path, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._root = root
        self._added = 0  # bytes, since the count began
        self._counted_at = 0.0
        self._work = self._recount()
        self._is_working = True
        while self.step():
            pass

    def add(self, nbytes: int) -> None:
        self.used += nbytes
        self._added += nbytes
        is_due = self.used > self.limit or time.monotonic() > self._counted_at + RECOUNT_S
        if is_due and not self._is_working:
            self._work, self._is_working = self._recount(), True
        self.step()

    def step(self) -> bool:
        """Do a little of a recount. Return False if none is under way."""
        self._is_working = next(self._work, False)
        return self._is_working

    def _recount(self) -> Iterator[bool]:
        self._added, counted = 0, 0
        files: list[tuple[int, int, str]] = []
        for folder in folders(self._root):
            for path, stat in stored_files(folder):
                if path.endswith(PARTIAL) and stat.st_mtime < time.time() - ABANDONED_S:
                    _delete(path, stat.st_mtime_ns)
                    continue
                files.append((stat.st_mtime_ns, stat.st_size, path))
                counted += stat.st_size
                if not len(files) % COUNTS_PER_STEP:
                    yield True
        self.used, self._counted_at = counted + self._added, time.monotonic()
        if self.used <= self.limit:
            return
        for number, (used_at, size, path) in enumerate(sorted(files), 1):
            if self.used <= 0.9 * self.limit:  # with a margin, so that this is rare
                return
            self.used -= size if _delete(path, used_at) else 0
            if not number % DELETIONS_PER_STEP:
                yield True


def _delete(path: str, used_at: int) -> bool:
    """Delete a file, unless it has been used since it was counted. Return whether it is gone."""
    with suppress(OSError):
        if Path(path).stat().st_mtime_ns == used_at:
            Path(path).unlink()
    return not Path(path).exists()
