"""Stores finished sequences, so that a request which begins like one skips that prefill."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx

from .blocks import BLOCK_TOKENS, Block, Entry, Snapshot, Tokens, shared_length, snapshot_keys
from .disk import Disk
from .interface import Tensors
from .tiers import Tiers

MIN_DURABLE = 256  # tokens; a shorter prefix is quicker to compute than worth a file
LONG_TURN = 512  # new tokens, beside whose blocks a few more snapshots on disk are little
RECENT_SNAPSHOTS = 4


class Step(NamedTuple):
    block: Block
    end: int  # how far the block agrees with the tokens that were looked up


@dataclass(frozen=True)
class Hit:
    length: int = 0  # that can be resumed
    shared: int = 0  # with any stored sequence, resumable or not
    path: Sequence[Step] = field(default_factory=list)
    snapshot: Snapshot | None = None

    @property
    def entries(self) -> list[Entry]:
        return [*(step.block for step in self.path), *filter(None, [self.snapshot])]


class PrefixStore:
    """Running caches are contiguous. Stored ones are a tree of blocks, with snapshots along it."""

    def __init__(self, needs_snapshots: bool, disk: Disk | None = None) -> None:
        self.tiers = Tiers(disk)
        self.disk_tokens = 0  # resumed from there, since the start
        self._needs_snapshots = needs_snapshots
        self._ends: set[Block] = set()
        self._windows: set[Snapshot] = set()

    def __len__(self) -> int:
        """The sequences that are in memory to their end."""
        return len(self._ends)

    @property
    def nbytes(self) -> int:
        return self.tiers.nbytes

    def find(self, tokens: Tokens) -> Hit:
        path = self._walk(tokens)
        shared = length = path[-1].end if path else 0
        snapshots = self._snapshots(tokens, shared)
        if self._needs_snapshots:
            length = snapshots[-1].length if snapshots else 0
        path = [Step(block, min(end, length)) for block, end in path if block.start < length]
        return Hit(length, shared, path, next((s for s in snapshots if s.length == length), None))

    def fetch(self, hit: Hit, room: int) -> bool:
        """Bring a hit into memory, within `room` bytes for the whole store. Else look again."""
        missing = [entry for entry in hit.entries if entry.tensors is None]
        self.tiers.touch(hit.entries)
        self.shrink(room - sum(entry.file_bytes for entry in missing), spare=hit.entries)
        if not all(map(self.tiers.fetch, missing)):
            return False
        self.disk_tokens += sum(end - block.start for block, end in hit.path if block in missing)
        self.use(hit)
        return True

    def use(self, hit: Hit) -> None:
        self.tiers.touch(hit.entries)
        if hit.snapshot:
            hit.snapshot.uses += 1
            self._windows |= set() if self._needs_snapshots else {hit.snapshot}

    def assemble(self, hit: Hit, capacity: int) -> Tensors:
        """A fetched hit's tensors, with slots for `capacity` tokens.

        They are lazy, so blocks that are evicted next are freed a layer at a time.
        """
        tensors = dict(hit.snapshot.tensors or {}) if hit.snapshot else {}
        blocks = [(block.tensors or {}, block.end - end) for block, end in hit.path]
        for name, first in blocks[0][0].items():
            if all(name in stored for stored, _ in blocks):  # a failed drafter leaves none
                parts = [s[name][:, :, :-cut] if cut else s[name] for s, cut in blocks]
                room = (*first.shape[:2], capacity - hit.length, first.shape[3])
                tensors[name] = mx.concatenate([*parts, mx.zeros(room, first.dtype)], axis=2)
        return tensors

    def add_snapshot(
        self, tokens: Tokens, take: Callable[[], Tensors], ends_reply: bool = False
    ) -> None:
        (key,) = snapshot_keys(tokens, [len(tokens)])
        if key not in self.tiers.entries and (tensors := take()):
            mx.eval(tensors := {name: mx.contiguous(array) for name, array in tensors.items()})
            entry = Snapshot(key=key, tensors=tensors, length=len(tokens), ends_reply=ends_reply)
            self.tiers.add(entry)

    def add_blocks(self, tokens: Tokens, slots: Callable[[int, int], Tensors]) -> list[Tensors]:
        """Cut the slots that are not stored yet.

        Returns them lazy, so that a caller who drops the states first frees a layer at a time.
        """
        path, cut = self._walk(tokens), []
        blocks, start = [step.block for step in path], path[-1].end if path else 0
        self._ends.difference_update(block for block, end in path if end == block.end < len(tokens))
        while start < len(tokens):
            end = min(len(tokens), start + BLOCK_TOKENS - start % BLOCK_TOKENS)
            cut.append({name: mx.contiguous(array) for name, array in slots(start, end).items()})
            parent, run = blocks[-1].key if blocks else "", tokens[start:end].copy()
            blocks.append(Block(parent=parent, start=start, tokens=run, tensors=cut[-1]))
            self._ends -= {self.tiers.entries.get(blocks[-1].key)}
            self.tiers.add(blocks[-1])
            start = end
        self._ends.update(blocks[-1:] if cut else ())
        self.tiers.touch(blocks)
        return cut

    def end_turn(self, tokens: Tokens, resumed_at: int) -> None:
        """Choose which of a stored sequence's snapshots stay in memory, and what goes to disk."""
        snapshots = self._snapshots(tokens, len(tokens))
        blocks = [step.block for step in self._walk(tokens)]
        if len(tokens) >= MIN_DURABLE:
            self.tiers.persist([*blocks, *_worth_writing(snapshots, resumed_at)])
        if self._needs_snapshots:  # the first usually ends a system prompt
            kept = [*snapshots[:1], *snapshots[-RECENT_SNAPSHOTS:]]
            for snapshot in snapshots:
                if snapshot not in kept and snapshot.uses < 2:
                    self.tiers.evict(snapshot)
        else:  # a draft model's window is quick to read or compute, so memory holds only the last
            kept = snapshots[-1:]
            for snapshot in self._windows.difference(kept):
                self.tiers.drop(snapshot)
            self._windows = set(kept)
        self.tiers.touch([*blocks, *reversed(kept)])

    def persist_short(self) -> None:
        """Have the conversations written that were too short for it, before the model leaves."""
        held = self.tiers.resident
        self.tiers.persist(e for e in held if isinstance(e, Block) and e.end < MIN_DURABLE)
        self.tiers.persist(e for e in held if isinstance(e, Snapshot) and e.length < MIN_DURABLE)

    def shrink(self, nbytes: int, spare: Sequence[Entry] = ()) -> None:
        """Evict the least recently used, down to so many bytes or to entries that are spared."""
        while self.tiers.resident and self.nbytes > nbytes:
            if (oldest := next(iter(self.tiers.resident))) in spare:
                return
            self.tiers.evict(oldest)
            self._ends -= {oldest}

    def _walk(self, tokens: Tokens) -> list[Step]:
        """The longest run of stored blocks. Two servers can have stored rivals for one place."""
        best: list[Step] = []
        paths: list[list[Step]] = [[]]
        while paths:
            path = paths.pop()
            parent, end = (path[-1].block.key, path[-1].end) if path else ("", 0)
            best = path if end > (best[-1].end if best else 0) else best
            if end < len(tokens):
                for block in self.tiers.children.get((parent, end, int(tokens[end])), ()):
                    step = Step(block, end + shared_length(block.tokens, tokens[end:]))
                    paths.append([*path, step])
        return best

    def _snapshots(self, tokens: Tokens, limit: int) -> list[Snapshot]:
        lengths = sorted(length for length in self.tiers.snapshots if 0 < length <= limit)
        found = map(self.tiers.entries.get, snapshot_keys(tokens, lengths))
        return [entry for entry in found if isinstance(entry, Snapshot)]


def _worth_writing(snapshots: Sequence[Snapshot], resumed_at: int) -> Sequence[Snapshot]:
    """A snapshot can outweigh a short turn's blocks, so such a turn writes one.

    That is of the kind that it resumed from: the end of the reply if the template repeats replies
    as they were written, and else the last boundary before it.
    """
    new = [snapshot for snapshot in snapshots if snapshot.length > resumed_at]
    if not new or not resumed_at or new[-1].length - resumed_at >= LONG_TURN:
        return new
    repeats = any(s.ends_reply for s in snapshots if s.length == resumed_at)
    return new[-1:] if repeats else new[-2:][:1]
