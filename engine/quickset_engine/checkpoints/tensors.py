"""Finds a checkpoint's output head among its tensors, without loading any."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .locating import WEIGHTS

HEAD = re.compile(r"(?:^|\.)lm_head\.weight$")
EMBEDDING = re.compile(r"(?:^|\.)(?:embed_tokens|embeddings?|embed_in|wte)\.weight$")
CHUNK = 1 << 20


@dataclass(frozen=True)
class Stored:
    """Where a tensor's bytes lie."""

    path: Path
    start: int
    end: int

    def chunks(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self.start)
            for offset in range(self.start, self.end, CHUNK):
                yield file.read(min(CHUNK, self.end - offset))

    def equals(self, other: "Stored") -> bool:
        pairs = zip(self.chunks(), other.chunks(), strict=True)
        return self.end - self.start == other.end - other.start and all(a == b for a, b in pairs)


def stored_tensors(folder: Path) -> dict[str, Stored]:
    tensors = {}
    for path in folder.glob(WEIGHTS):
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if 8 + length > path.stat().st_size:
                raise ValueError(f"{path.name} is cut short, or is no safetensors file")
            header = json.loads(file.read(length))
        for name in header.keys() - {"__metadata__"}:
            start, end = (8 + length + offset for offset in header[name]["data_offsets"])
            tensors[name] = Stored(path, start, end)
    return tensors


def has_own_head(folder: Path) -> bool:
    """Return whether an `lm_head` is stored that is not a copy of the embedding."""
    tensors = stored_tensors(folder)
    head, embedding = (
        min(filter(pattern.search, tensors), key=len, default=None) for pattern in (HEAD, EMBEDDING)
    )
    return bool(head and not (embedding and tensors[head].equals(tensors[embedding])))
