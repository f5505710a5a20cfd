"""Keeps the outcome of each race between a kernel and its reference.

The two round differently. If a close race went the other way after a restart, so could a near-tie
in a reply.
"""

import hashlib
import json
import logging
import os
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from ..errors import one_line
from . import machine
from .trials import Timing

log = logging.getLogger(__name__)


class SavedRaces(BaseModel):
    format: Literal[1] = 1
    setup: dict[str, str]
    ms: dict[str, Timing]  # by size


class Races:
    """One file for each variant, so that processes with different models never write the same."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._setup = {"machine": machine.describe(), "versions": machine.versions()}

    def load(self, variant: object) -> dict[str, Timing]:
        path, setup = self._locate(variant)
        try:
            saved = SavedRaces.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValidationError):
            log.warning("Ignoring the kernel races in %s: damaged, or of another format", path)
            return {}
        return saved.ms if saved.setup == setup else {}

    def save(self, variant: object, ms: dict[str, Timing]) -> None:
        path, setup = self._locate(variant)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            partial.write_text(SavedRaces(setup=setup, ms=ms).model_dump_json())
            partial.replace(path)
        except OSError as error:
            log.warning("Cannot save the kernel races: %s", one_line(error))

    def _locate(self, variant: object) -> tuple[Path, dict[str, str]]:
        setup = self._setup | {"variant": repr(variant)}
        digest = hashlib.sha256(json.dumps(setup, sort_keys=True).encode()).hexdigest()
        return self._folder / f"{digest[:16]}.json", setup
