"""What the prefix store holds in memory: blocks of slots, and snapshots."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx

from .interface import Tensors
from .prefix import Scope, Tokens

BLOCK_TOKENS = 256
BYTES_PER_OBJECT = 400  # that Python and MLX take for an entry or an array, whatever it holds


@dataclass(eq=False, kw_only=True)
class Entry:
    tensors: Tensors  # emptied when it leaves memory

    @property
    def nbytes(self) -> int:
        arrays = self.tensors.values()
        return sum(array.nbytes + BYTES_PER_OBJECT for array in arrays) + BYTES_PER_OBJECT


@dataclass(eq=False, kw_only=True)
class Block(Entry):
    """The slots of a run of tokens.

    A block begins where its sequence left the stored ones, which may be inside its parent. So no
    slot is held twice.
    """

    parent: "Block | None"
    start: int
    tokens: Tokens
    readers: dict[Scope, int] = field(default_factory=dict)  # how far each scope may use it

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.tokens.nbytes


@dataclass(eq=False, kw_only=True)
class Snapshot(Entry):
    """The state that has no slots, after `length` tokens."""

    key: bytes
    length: int
    ends_reply: bool = False
    uses: int = 0


class Step(NamedTuple):
    block: Block
    end: int  # how far the block agrees with the tokens that were looked up


def end_of(path: Sequence[Step]) -> int:
    return path[-1].end if path else 0


def trimmed(slots: mx.array, start: int, end: int, stored_end: int) -> mx.array:
    """Return the slots from `start` to `end`, out of some that reach to `stored_end`.

    They are counted from the back, because a drafter's may lag, and then the first token has none.
    """
    size = slots.shape[2]
    first, last = max(0, size - (stored_end - start)), size - (stored_end - end)
    return slots if (first, last) == (0, size) else slots[:, :, first:last]


def pieces(path: Sequence[Step], start: int = 0) -> dict[str, list[mx.array]]:
    """Return each tensor's slots along a path, from `start` on. A failed drafter leaves none."""
    return {
        name: [trimmed(block.tensors[name], start, end, block.end) for block, end in path]
        for name in path[0].block.tensors
        if all(name in block.tensors for block, _ in path)
    }
