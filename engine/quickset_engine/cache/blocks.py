"""What the prefix store holds: blocks of slots, and snapshots."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from .interface import Tensors

BLOCK_TOKENS = 256
BYTES_PER_OBJECT = 400  # that Python and MLX take for an entry or an array, whatever it holds

Tokens = NDArray[np.int64]


def shared_length(one: Tokens, other: Tokens) -> int:
    size = min(len(one), len(other))
    differs = one[:size] != other[:size]
    return int(differs.argmax()) if differs.any() else size


@dataclass(eq=False, kw_only=True)
class Entry:
    """It is in memory, or on disk, or both."""

    key: str
    tensors: Tensors | None = None
    file_bytes: int = 0  # 0 unless it is on disk

    @property
    def nbytes(self) -> int:
        arrays = (self.tensors or {}).values()
        return sum(array.nbytes + BYTES_PER_OBJECT for array in arrays) + BYTES_PER_OBJECT


@dataclass(eq=False, kw_only=True)
class Block(Entry):
    """The slots of a run of tokens, named by a hash chain over all that leads up to them.

    A block begins where its sequence left the stored ones, which may be inside its parent, and ends
    at the next multiple of `BLOCK_TOKENS` at the latest. So no slot is held or written twice.
    """

    key: str = field(init=False)
    parent: str  # its key; empty for the first
    start: int
    tokens: Tokens

    def __post_init__(self) -> None:
        chained = f"{self.parent} {self.start} ".encode() + self.tokens.tobytes()
        self.key = hashlib.sha256(chained).hexdigest()[:32]

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.tokens.nbytes


@dataclass(eq=False, kw_only=True)
class Snapshot(Entry):
    """The state that has no slots, after `length` tokens. It is named by a hash of those."""

    length: int
    ends_reply: bool = False
    uses: int = 0


def snapshot_keys(tokens: Tokens, lengths: Iterable[int]) -> Iterator[str]:
    """The key at each of some rising lengths, in one pass over the tokens."""
    digest, done = hashlib.sha256(b"snapshot"), 0
    for length in lengths:
        digest.update(tokens[done:length].tobytes())
        done = length
        yield digest.hexdigest()[:32]
