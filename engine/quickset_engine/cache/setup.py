"""Names all that decides the bits of a stored block, so that no other set-up ever finds it."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path


def files_stamp(files: Iterable[Path]) -> list[object]:
    """Reading the weights through would take too long. A file's ctime cannot be put back."""
    stats = ((path.name, path.stat()) for path in files)
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]


def setup_key(facts: Iterable[object]) -> str:
    return hashlib.sha256(json.dumps(list(facts)).encode()).hexdigest()[:16]
