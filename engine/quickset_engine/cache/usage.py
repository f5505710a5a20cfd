"""What the disk cache holds, for `quickset cache` and `quickset rm`."""

import re
import shutil
from collections import Counter, defaultdict
from os import stat_result
from pathlib import Path
from typing import NamedTuple

from .folders import LABEL, WEIGHTS, folders, remove, stored_files
from .folders import remove_stale as remove_stale
from .folders import root_under as root_under

DEFAULT_SHARE, DEFAULT_MOST = 0.1, 50 * 10**9
UNKNOWN = "unknown"


class Usage(NamedTuple):
    model: str
    files: int
    nbytes: int
    last_used: float
    weights: int  # the bytes, among all, of packed weights


def usage(home: Path) -> list[Usage]:
    """Sum up each model's files, the most recently used model first."""
    by_model: defaultdict[str, list[stat_result]] = defaultdict(list)
    weights: Counter[str] = Counter()
    for folder in folders(root_under(home)):
        model = _label(folder)
        for path, stat in stored_files(folder):
            by_model[model].append(stat)
            weights[model] += stat.st_size if path.endswith(WEIGHTS) else 0
    found = (
        Usage(
            model,
            len(stats),
            sum(s.st_size for s in stats),
            max(s.st_mtime for s in stats),
            weights[model],
        )
        for model, stats in by_model.items()
    )
    return sorted(found, key=lambda one: -one.last_used)


def clear(home: Path, model: str | None = None) -> None:
    """Delete one model's files, or all. Servers that are running only prefill again.

    A folder that has lost its label may be that model's, and goes too.
    """
    for folder in folders(root_under(home)):
        if model is None or _is_of(_label(folder), model):
            remove(folder)


def default_limit(home: Path) -> int:
    """Return a share of the space that would be free without the cache."""
    existing = next(folder for folder in (home, *home.absolute().parents) if folder.exists())
    free = shutil.disk_usage(existing).free + sum(one.nbytes for one in usage(home))
    return min(int(DEFAULT_SHARE * free), DEFAULT_MOST)


def _label(folder: Path) -> str:
    try:
        return (folder / LABEL).read_text(encoding="utf-8", errors="replace") or UNKNOWN
    except OSError:
        return UNKNOWN


def _is_of(label: str, model: str) -> bool:
    """A repository may have been served in other capitals, at a revision, or by its folder."""
    label, model = label.lower(), model.lower()
    cached_as = f"models--{model.replace('/', '--')}"
    return (
        model in (label, re.split("[@:]", label)[0])
        or label == UNKNOWN
        or cached_as in Path(label).parts
    )
