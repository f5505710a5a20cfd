"""Stores finished sequences, so that a request which begins like one skips that prefill."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from . import spans
from .blocks import BLOCK_TOKENS, Block, Entry, Snapshot, Step, end_of, pieces, trimmed
from .disk import Disk, Stored
from .interface import Tensors
from .prefix import Prefix
from .saving import Turn, save
from .spans import SLOTS, SNAPSHOT, Span
from .tiers import Tiers

MIN_DURABLE = 256  # tokens; a shorter prefix is quicker to compute than worth a file
RECENT_SNAPSHOTS = 4


@dataclass(frozen=True)
class Hit:
    """What memory has of a prefix."""

    length: int  # that can be resumed
    shared: int  # with any stored sequence, resumable or not
    path: Sequence[Step]
    snapshot: Snapshot | None

    @property
    def entries(self) -> list[Entry]:
        return [*(step.block for step in self.path), *filter(None, [self.snapshot])]


class Missing(NamedTuple):
    """What the disk has of a prefix beyond that."""

    spans: Sequence[Span]
    length: int  # that can be resumed with them
    snapshot: bytes | None  # the secret of the one at that length
    nbytes: int


class PrefixStore:
    """Running caches are contiguous. Stored ones are a tree of blocks, with snapshots along it."""

    def __init__(
        self, needs_snapshots: bool, disk: Disk | None = None, boundaries: Collection[int] = ()
    ) -> None:
        """`boundaries` are the tokens that separate messages, where files are looked for first."""
        self.tiers = Tiers(disk)
        self.needs_snapshots = needs_snapshots
        self.disk_tokens = 0  # resumed from there, since the start
        self._boundaries = boundaries
        self._ends: set[Entry] = set()
        self._windows: set[Snapshot] = set()
        self._short: dict[Entry, Turn] = {}  # not worth files yet, under their last blocks

    def __len__(self) -> int:
        """Count the sequences that are in memory to their end."""
        return len(self._ends)

    @property
    def nbytes(self) -> int:
        return self.tiers.nbytes

    def find(self, prefix: Prefix) -> Hit:
        path = self._walk(prefix)
        shared = length = end_of(path)
        snapshots = self._snapshots(prefix.until(shared))
        if self.needs_snapshots:
            length = snapshots[-1].length if snapshots else 0
        path = [Step(block, min(end, length)) for block, end in path if block.start < length]
        return Hit(length, shared, path, next((s for s in snapshots if s.length == length), None))

    def find_on_disk(self, prefix: Prefix, limit: int) -> Missing | None:
        """Look for files that bring a prefix further than memory does, up to `limit` tokens."""
        if not (self.tiers.disk and limit):
            return None
        describe, hit = self.tiers.describe, self.find(prefix.until(limit))
        found = spans.find(prefix, hit.length, describe, self._boundaries)
        ends = [(span.end, span.secret) for span in found]
        if self.needs_snapshots:
            ends = [(end, secret) for end, secret in ends if end <= limit]
        elif not (found or hit.snapshot):  # a draft model's window may be there all the same
            ends = [(hit.length, prefix.digest(hit.length).digest())]
        for end, secret in reversed(ends):
            snapshot = describe(secret + SNAPSHOT) if end <= limit else None
            if snapshot or (not self.needs_snapshots and min(end, limit) > hit.length):
                wanted = spans.needed([span for span in found if span.end <= end], hit.shared)
                nbytes = sum(file.nbytes for file in (*wanted, snapshot) if file)
                return Missing(wanted, min(end, limit), secret if snapshot else None, nbytes)
            if not self.needs_snapshots:
                break
        return None

    def load(self, prefix: Prefix, missing: Missing, room: int) -> bool:
        """Bring files into memory, within `room` bytes for the whole store. Else look again."""
        path = self._walk(prefix := prefix.until(missing.length))
        held, had = [step.block for step in path], end_of(path)
        self.tiers.touch(held)
        self.shrink(room - missing.nbytes, spare=held)
        now = time.time_ns()
        for index, span in enumerate(missing.spans):
            start, end = end_of(path), min(span.end, missing.length)
            if start >= end:
                continue
            stored = self._read(span.secret + SLOTS, now - 1000 * index)
            if not stored or stored.notes["start"] > start:
                return False
            slots = {name: trimmed(x, start, end, span.end) for name, x in stored.tensors.items()}
            mx.eval(self._append(prefix, path, end, slots))
        if missing.snapshot:
            if not (stored := self._read(missing.snapshot + SNAPSHOT, now)):
                return False
            self.add_snapshot(prefix, stored.tensors.copy, stored.notes["ends_reply"])
        self.disk_tokens += missing.length - had
        return True

    def use(self, hit: Hit) -> None:
        self.tiers.touch(hit.entries)
        if hit.snapshot:
            hit.snapshot.uses += 1
            self._windows |= set() if self.needs_snapshots else {hit.snapshot}

    def assemble(self, hit: Hit, capacity: int) -> Tensors:
        """Return a hit's tensors, with slots for `capacity` tokens.

        They are lazy, so blocks that are evicted next are freed a layer at a time.
        """
        tensors = dict(hit.snapshot.tensors) if hit.snapshot else {}
        for name, parts in pieces(hit.path).items():
            first = parts[0]
            room = (*first.shape[:2], capacity - hit.length, first.shape[3])
            tensors[name] = mx.concatenate([*parts, mx.zeros(room, first.dtype)], axis=2)
        return tensors

    def add_snapshot(
        self, prefix: Prefix, take: Callable[[], Tensors], ends_reply: bool = False
    ) -> None:
        (key,) = prefix.snapshot_keys([len(prefix)])
        if key not in self.tiers.snapshots and (tensors := take()):
            mx.eval(tensors := {name: mx.contiguous(array) for name, array in tensors.items()})
            entry = Snapshot(key=key, tensors=tensors, length=len(prefix), ends_reply=ends_reply)
            self.tiers.add(entry)

    def add_blocks(self, prefix: Prefix, slots: Callable[[int, int], Tensors]) -> list[Tensors]:
        """Cut the slots that are not stored yet.

        Returns them lazy, so that a caller who drops the states first frees a layer at a time.
        """
        path, cut = self._walk(prefix), []
        self._ends.difference_update(block for block, end in path if end == block.end < len(prefix))
        while (start := end_of(path)) < len(prefix):
            end = min(len(prefix), start + BLOCK_TOKENS - start % BLOCK_TOKENS)
            cut.append(self._append(prefix, path, end, slots(start, end)))
        self._ends.update([path[-1].block] if cut else ())
        self.tiers.touch([step.block for step in path])
        return cut

    def end_turn(self, prefix: Prefix, turn: Turn) -> None:
        """Choose which of a stored sequence's snapshots stay in memory, and what goes to disk."""
        if self.tiers.disk and len(turn.prefix) >= MIN_DURABLE:
            self._save(turn)
        elif self.tiers.disk and (path := self._walk(turn.prefix)):
            self._short.setdefault(path[-1].block, turn._replace(resumed_at=0))
        snapshots = self._snapshots(prefix)
        if self.needs_snapshots:  # the first usually ends a system prompt
            early = [s for s in snapshots if s is snapshots[0] or s.length == prefix.opening]
            kept = [*early, *snapshots[-RECENT_SNAPSHOTS:]]
            for snapshot in snapshots:
                if snapshot not in kept and snapshot.uses < 2:
                    self.tiers.evict(snapshot)
        else:  # a draft model's window is quick to read or compute, so memory holds only the last
            kept = snapshots[-1:]
            for snapshot in self._windows.difference(kept):
                self.tiers.drop(snapshot)
            self._windows = set(kept)
        self.tiers.touch([*(step.block for step in self._walk(prefix)), *reversed(kept)])

    def persist_short(self) -> None:
        """Have the conversations written that were too short for it, before the model leaves."""
        for turn in self._short.values():
            self._save(turn)
        self._short.clear()

    def shrink(self, nbytes: int, spare: Sequence[Entry] = ()) -> None:
        """Evict the least recently used, down to so many bytes or to entries that are spared."""
        while self.tiers.resident and self.nbytes > nbytes:
            if (oldest := next(iter(self.tiers.resident))) in spare:
                return
            self.tiers.evict(oldest)
            self._ends.discard(oldest)
            self._short.pop(oldest, None)

    def _walk(self, prefix: Prefix) -> list[Step]:
        """Return the longest run of blocks, after borrowing the opening if others have more of it.

        If the prefix's own scope has more, it lends that.
        """
        tiers, opening = self.tiers, prefix.opening
        own = tiers.walk(prefix.scope, prefix.tokens)
        common = tiers.walk(prefix.opening_scope, prefix.tokens[:opening])
        if end_of(common) > end_of(own):
            tiers.grant(prefix.scope, common, opening)
            return tiers.walk(prefix.scope, prefix.tokens)
        if end_of(common) < min(opening, end_of(own)):
            tiers.grant(prefix.opening_scope, own, opening)
        return own

    def _append(self, prefix: Prefix, path: list[Step], end: int, slots: Tensors) -> Tensors:
        """Extend a path by a new block, and return that block's tensors."""
        parent, start = path[-1] if path else (None, 0)
        tensors = {name: mx.contiguous(array) for name, array in slots.items()}
        tokens = prefix.tokens[start:end].copy()
        self.tiers.add(block := Block(parent=parent, start=start, tokens=tokens, tensors=tensors))
        path.append(Step(block, end))
        self.tiers.grant(prefix.scope, path[-1:], end)
        self.tiers.grant(
            prefix.opening_scope, path if start < prefix.opening else (), prefix.opening
        )
        return tensors

    def _snapshots(self, prefix: Prefix) -> list[Snapshot]:
        lengths = sorted(length for length in self.tiers.snapshot_lengths if length <= len(prefix))
        return list(filter(None, map(self.tiers.snapshots.get, prefix.snapshot_keys(lengths))))

    def _save(self, turn: Turn) -> None:
        if end_of(path := self._walk(turn.prefix)) == len(turn.prefix):
            save(self.tiers, turn, path, self._snapshots(turn.prefix), self._boundaries)

    def _read(self, secret: bytes, used_at: int) -> Stored | None:
        assert self.tiers.disk
        self.tiers.write(secret)  # if it is still waiting
        self.tiers.disk.touch(secret, used_at)
        return self.tiers.disk.read(secret, with_tensors=True)
