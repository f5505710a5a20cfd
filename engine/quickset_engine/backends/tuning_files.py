"""Keeps the outcome of each race between a kernel and its reference.

The two round differently. If a close race went the other way after a restart, so could a near-tie
in a reply.
"""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from .. import files
from . import machine
from .autotune import Timing


class SavedTuning(BaseModel):
    format: Literal[1] = 1
    setup: dict[str, str]
    ms: dict[str, Timing]  # by size


class TuningFiles:
    """Each variant has a file, so that processes with different models never write the same one."""

    def __init__(self, folder: Path) -> None:
        """Read the files, and remove those that are damaged or were timed on other kernels."""
        self._folder = folder
        self._setup = {"machine": machine.describe(), "build": machine.build()}
        self._saved: list[SavedTuning] = []
        for path in folder.glob("*.json"):
            with suppress(OSError):
                with suppress(ValidationError):
                    saved = SavedTuning.model_validate_json(path.read_bytes())
                    if saved.setup.get("build") == self._setup["build"]:
                        self._saved.append(saved)
                        continue
                path.unlink()

    def load(self, variant: object) -> dict[str, Timing]:
        setup = self._setup | {"variant": repr(variant)}
        return next((saved.ms for saved in self._saved if saved.setup == setup), {})

    def save(self, variant: object, ms: dict[str, Timing]) -> None:
        saved = SavedTuning(setup=self._setup | {"variant": repr(variant)}, ms=ms)
        files.save(files.path_for(self._folder, saved.setup), saved.model_dump_json())
