"""The prefix store's entries in memory, and the files that are yet to be made of them."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .blocks import BYTES_PER_OBJECT, Block, Entry, Snapshot, Step, end_of
from .disk import Disk, Stored
from .interface import Tensors
from .prefix import Scope, Tokens, shared_length
from .seal import Notes

Edge = tuple[Scope, Block | None, int, int]  # a block's reader, parent, start and first token


class Unwritten(NamedTuple):
    notes: Notes
    sources: Sequence[Entry]
    take: Callable[[], Tensors]
    used_at: int  # in nanoseconds


class Tiers:
    def __init__(self, disk: Disk | None) -> None:
        self.disk = disk
        self.nbytes = 0  # in memory
        self.children: dict[Edge, list[Block]] = {}
        self.snapshots: dict[bytes, Snapshot] = {}
        self.snapshot_lengths = Counter[int]()
        self.resident: OrderedDict[Entry, int] = OrderedDict()  # the least recently used first
        self.unwritten: dict[bytes, Unwritten] = {}  # by secret; each waits for an idle engine

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Snapshot):
            self.snapshots[entry.key] = entry
            self.snapshot_lengths[entry.length] += 1
        self.resident[entry] = size = self.cost(entry)
        self.nbytes += size

    def cost(self, entry: Entry) -> int:
        return entry.nbytes

    def grant(self, scope: Scope, path: Sequence[Step], length: int) -> None:
        """Let a scope use the first `length` tokens of a path."""
        for block, end in (step for step in path if step.block.start < length):
            if scope not in block.readers:
                self.children.setdefault(_edge(scope, block), []).append(block)
                self.resident[block] += BYTES_PER_OBJECT
                self.nbytes += BYTES_PER_OBJECT
            block.readers[scope] = max(block.readers.get(scope, 0), min(end, length))

    def walk(self, scope: Scope, tokens: Tokens) -> list[Step]:
        """Return the longest run of blocks that a scope may use for these tokens.

        A scope that has borrowed an opening can have rivals for one place.
        """
        best: list[Step] = []
        paths: list[list[Step]] = [[]]
        while paths:
            path = paths.pop()
            parent, end = path[-1] if path else (None, 0)
            best = path if end > end_of(best) else best
            if end < len(tokens):
                for block in self.children.get((scope, parent, end, int(tokens[end])), ()):
                    shared = shared_length(block.tokens, tokens[end : block.readers[scope]])
                    paths.append([*path, Step(block, end + shared)])
        return best

    def touch(self, entries: Sequence[Entry]) -> None:
        """Note a use. Of these, the last is the first to be evicted."""
        for entry in reversed(entries):
            if entry in self.resident:
                self.resident.move_to_end(entry)

    def evict(self, entry: Entry) -> None:
        """Write the files that need an entry, and free its memory."""
        for secret in self._needing(entry):
            self.write(secret)
        self.drop(entry)

    def drop(self, entry: Entry) -> None:
        """Free an entry's memory, even if it was yet to be written."""
        for secret in self._needing(entry):
            del self.unwritten[secret]
        if entry not in self.resident:
            return
        self.nbytes -= self.resident.pop(entry)
        entry.tensors = {}
        if isinstance(entry, Snapshot):
            del self.snapshots[entry.key]
            self.snapshot_lengths -= {entry.length: 1}
        elif isinstance(entry, Block):
            for edge in (_edge(scope, entry) for scope in entry.readers):
                self.children[edge].remove(entry)
                if not self.children[edge]:
                    del self.children[edge]

    def describe(self, secret: bytes) -> Stored | None:
        """Return a file's notes, whether it is written already or waits for that."""
        if waiting := self.unwritten.get(secret):
            return Stored(waiting.notes, 0, {})
        return self.disk.read(secret) if self.disk else None

    def write(self, secret: bytes) -> None:
        if (file := self.unwritten.pop(secret, None)) and self.disk:
            self.disk.write(secret, file.notes, file.take(), file.used_at)

    def write_next(self) -> bool:
        """Write one file, or do a step of a recount. Return False if nothing was due."""
        if secret := next(iter(self.unwritten), None):
            self.write(secret)
        return bool(secret or (self.disk and self.disk.quota.step()))

    def _needing(self, entry: Entry) -> list[bytes]:
        return [secret for secret, file in self.unwritten.items() if entry in file.sources]


def _edge(scope: Scope, block: Block) -> Edge:
    return scope, block.parent, block.start, int(block.tokens[0])
