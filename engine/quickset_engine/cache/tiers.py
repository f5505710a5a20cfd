"""Where the prefix store's entries are: in memory while there is room, and on disk if they pay."""

import time
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence

from .blocks import Block, Entry, Snapshot
from .disk import Disk

Edge = tuple[str, int, int]  # a block's parent, its start and its first token


class Tiers:
    def __init__(self, disk: Disk | None) -> None:
        self.disk = disk
        self.nbytes = 0  # in memory
        self.entries: dict[str, Entry] = {}
        self.children: dict[Edge, list[Block]] = {}
        self.snapshots: defaultdict[int, int] = defaultdict(int)  # how many there are, by length
        self.resident: OrderedDict[Entry, int] = OrderedDict()  # the least recently used first
        self._unwritten: OrderedDict[Entry, int] = OrderedDict()  # with the time of their last use
        self._rejected: set[str] = set()  # on a disk that does not let them be deleted
        self.rescan()

    def add(self, entry: Entry) -> None:
        if stray := self.entries.get(entry.key):  # it had lost its parent, which is now back
            stray.file_bytes = 0
            self.drop(stray)
        self.entries[entry.key] = entry
        if isinstance(entry, Block):
            self.children.setdefault(_edge(entry), []).append(entry)
        elif isinstance(entry, Snapshot):
            self.snapshots[entry.length] += 1
        self.book(entry)

    def book(self, entry: Entry) -> None:
        """Count an entry's tensors, if it has just got them."""
        if entry.tensors is not None and entry not in self.resident:
            self.resident[entry] = size = entry.nbytes
            self.nbytes += size

    def touch(self, entries: Sequence[Entry]) -> None:
        """Note a use. Of these, the last is the first to be evicted."""
        for entry in reversed(entries):
            if entry in self.resident:
                self.resident.move_to_end(entry)
        if self.disk:
            self.disk.touch([entry for entry in entries if entry.file_bytes], time.time_ns())

    def fetch(self, entry: Entry) -> bool:
        """Bring an entry into memory. If that fails, it is forgotten."""
        if entry.tensors is None and self.disk:
            entry.tensors = self.disk.read(entry)
        if entry.tensors is None:
            self._rejected.add(entry.key)
            self._forget(entry)
        self.book(entry)
        return entry.tensors is not None

    def persist(self, entries: Iterable[Entry]) -> None:
        """Have these written when the engine is idle, or else before they leave memory."""
        now = time.time_ns()
        for entry in entries if self.disk else ():
            if not entry.file_bytes:
                self._unwritten[entry] = now

    def write_next(self) -> bool:
        """Write one entry. False if none was waiting."""
        if entry := next(iter(self._unwritten), None):
            self._write(entry)
        return bool(entry)

    def evict(self, entry: Entry) -> None:
        self._write(entry)
        self.drop(entry)

    def drop(self, entry: Entry) -> None:
        """Free its memory, even if it was yet to be written."""
        self._unwritten.pop(entry, None)
        self.nbytes -= self.resident.pop(entry, 0)
        entry.tensors = None
        if not entry.file_bytes:
            self._forget(entry)

    def rescan(self) -> None:
        """Follow what other servers, the limit and the user have done to the files."""
        if not self.disk:
            return
        keys = self.disk.keys()
        for key in self.entries.keys() - keys:
            entry = self.entries[key]
            entry.file_bytes = 0
            if entry.tensors is None:
                self._forget(entry)
        self._rejected &= keys
        for key in keys.difference(self.entries, self._rejected):
            if found := self.disk.describe(key):
                self.add(found)
            else:
                self._rejected.add(key)

    def _write(self, entry: Entry) -> None:
        used_at = self._unwritten.pop(entry, None)
        if used_at and self.disk and entry.tensors is not None:
            self.disk.write(entry, entry.tensors, used_at)
            self._rejected.discard(entry.key)

    def _forget(self, entry: Entry) -> None:
        """Blocks that follow it can no longer be found, and so grow old."""
        if self.entries.pop(entry.key, None) is None:
            return
        if isinstance(entry, Block):
            self.children[_edge(entry)].remove(entry)
            if not self.children[_edge(entry)]:
                del self.children[_edge(entry)]
        elif isinstance(entry, Snapshot):
            self.snapshots[entry.length] -= 1
            if not self.snapshots[entry.length]:
                del self.snapshots[entry.length]


def _edge(block: Block) -> Edge:
    return block.parent, block.start, int(block.tokens[0])
