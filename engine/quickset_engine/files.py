"""Names and writes the small files in which measurements outlive a run."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path

from .errors import one_line

log = logging.getLogger(__name__)


def path_for(folder: Path, setup: Mapping[str, str]) -> Path:
    digest = hashlib.sha256(json.dumps(setup, sort_keys=True).encode()).hexdigest()
    return folder / f"{digest[:16]}.json"


def save(path: Path, text: str) -> None:
    """Replace the file in one step. A failure is only logged, since all can be measured again."""
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text)
        partial.replace(path)
    except OSError as error:
        log.warning("Cannot save %s: %s", path, one_line(error))
