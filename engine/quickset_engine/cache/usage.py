"""What the disk cache holds, for `quickset cache`."""

import shutil
from collections import defaultdict
from contextlib import suppress
from os import stat_result
from pathlib import Path
from typing import NamedTuple

from .disk import LABEL, root_under, stored_files

DEFAULT_SHARE, DEFAULT_MOST = 0.1, 50 * 10**9


class Usage(NamedTuple):
    model: str
    files: int
    nbytes: int
    last_used: float


def usage(home: Path) -> list[Usage]:
    """For each model, the most recently used first."""
    by_model: defaultdict[str, list[stat_result]] = defaultdict(list)
    for path, stat in stored_files(root_under(home)).items():
        model = "unknown"
        with suppress(OSError):
            model = (path.parent / LABEL).read_text(encoding="utf-8", errors="replace")
        by_model[model].append(stat)
    found = (
        Usage(model, len(stats), sum(s.st_size for s in stats), max(s.st_mtime for s in stats))
        for model, stats in by_model.items()
    )
    return sorted(found, key=lambda one: -one.last_used)


def clear(home: Path, model: str | None = None) -> None:
    """Delete one model's files, or all. Servers that are running only prefill again."""
    for folder in root_under(home).glob("*/"):
        if model is None or (folder / LABEL).read_text(encoding="utf-8") == model:
            shutil.rmtree(folder)


def default_limit(home: Path) -> int:
    """A share of the space that would be free without the cache."""
    existing = next(folder for folder in (home, *home.absolute().parents) if folder.exists())
    free = shutil.disk_usage(existing).free + sum(one.nbytes for one in usage(home))
    return min(int(DEFAULT_SHARE * free), DEFAULT_MOST)
