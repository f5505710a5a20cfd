"""Decides which of a model's sequences run, and which wait."""

from collections import deque
from collections.abc import Collection
from itertools import islice

from ..models.lora import Adapters
from ..request import ms_since
from ..seq import Seq, Status
from ..vision import VisionTower
from .memory import Memory
from .prefix_cache import PrefixCache

HEADROOM = 256  # tokens that all must be able to grow by before another sequence joins


class Scheduler:
    """First come, first served, within the batch size and the memory for caches.

    When memory runs short, cached prefixes go first. Then new requests wait. As a last resort the
    youngest running sequence is cached and goes back to the head of the queue. It later prefills
    whatever has been evicted by then, and its reply is the same.

    A vision tower takes its room from the caches while a prompt has images to read. It then stays
    until the batch needs that room. So does a LoRA adapter, while a sequence uses it.
    """

    def __init__(
        self,
        max_batch: int,
        memory: Memory,
        prefix_cache: PrefixCache,
        tower: VisionTower | None = None,
        adapters: Adapters | None = None,
    ) -> None:
        self.waiting: deque[Seq] = deque()
        self.running: list[Seq] = []
        self.prefix_cache = prefix_cache
        self.preemptions = 0
        self.limit = memory.for_caches  # a host lowers it while other models take a share
        self.most_cached = self.limit  # and this, when the machine is short of memory
        self._max_batch = max_batch
        self._memory = memory
        self._tower, self._adapters = tower, adapters
        self._turn = 0

    @property
    def caches(self) -> int:
        """The bytes that are set aside for the caches of the batch."""
        return self._needed(self.running)

    @property
    def used(self) -> int:
        """The bytes that the batch needs now, the tower included."""
        return self.bytes_for(self.running)

    @property
    def wanted(self) -> int:
        """The bytes that it would need for the next steps, with the sequences next in line."""
        batch = [*self.running, *islice(self.waiting, self._max_batch - len(self.running))]
        return self.bytes_for(batch, HEADROOM)

    @property
    def kept(self) -> int:
        """The bytes that are only kept for later: cached prefixes, idle adapters, an idle tower."""
        tower = self._tower.nbytes if self._tower else 0
        idle = self._held_adapters - self._for_adapters(self.running)
        return self.prefix_cache.nbytes + max(0, tower - self._for_tower(self.running)) + idle

    @property
    def room(self) -> int:
        """The bytes that the sequences which have started leave for cached prefixes."""
        started = [seq for seq in self.running if seq.status is not Status.ADMITTED]
        tower = max(self._for_tower(self.running), self._tower.nbytes if self._tower else 0)
        return self.limit - self._needed(started) - tower - self._held_adapters

    def bytes_for(self, seqs: list[Seq], growth: int = 0) -> int:
        return self._needed(seqs, growth) + self._for_tower(seqs) + self._for_adapters(seqs)

    def schedule(self) -> None:
        while len(self.running) > 1 and self.used > self.limit:
            self.waiting.appendleft(seq := self.running.pop())
            seq.status = Status.WAITING
            self.prefix_cache.insert(seq, self.room, self._needed([seq]))
            self.preemptions += 1
        while self.waiting and len(self.running) < self._max_batch:
            joined = [*self.running, self.waiting[0]]
            if self.running and self.bytes_for(joined, HEADROOM) > self.limit:
                break
            self.running.append(seq := self.waiting.popleft())
            seq.timings.queue_ms = seq.timings.queue_ms or ms_since(seq.request.arrival)
            seq.status = Status.ADMITTED
        self.shrink()

    def shrink(self) -> None:
        """Drop what is only kept for later, as far as the batch needs its room."""
        tower = None if self._for_tower(self.running) else self._tower
        if tower and tower.nbytes > self.limit - self.caches - self._held_adapters:
            tower.unload()
        if self._held_adapters > self.limit - self.caches - self._for_tower(self.running):
            self.unload_adapters()
        self.prefix_cache.shrink(min(self.room, self.most_cached))

    def unload_adapters(self, spared: Collection[str] = ()) -> None:
        """Unload those that no sequence uses."""
        if self._adapters:
            self._adapters.keep({*spared, *_adapters_of(self.running)})

    def next_to_prefill(self) -> Seq | None:
        """The oldest prompt and the shortest take turns, so neither kind holds up the other."""
        prefilling = [seq for seq in self.running if seq.is_prefilling]
        if not prefilling:
            return None
        self._turn += 1
        if self._turn % 2 or not prefilling[1:]:
            return prefilling[0]
        return min(prefilling, key=self._to_prefill)

    def start_prefill(self, seq: Seq) -> None:
        """Look for a prefix only at its first turn, as others may prefill part of it until then."""
        if seq.status is Status.ADMITTED:
            if self._adapters:
                self._adapters.load(seq.request.adapters)
            self.prefix_cache.resume(seq, self.running, self.room, self._needed([seq]))
            seq.status = Status.RUNNING
            seq.commit()

    def end_chunk(self, seq: Seq) -> None:
        if seq.snapshot_at and seq.snapshot_at[0] == seq.num_computed:
            del seq.snapshot_at[0]
            self.prefix_cache.snapshot(seq)
            self.prefix_cache.shrink(self.room)

    def restart(self, seq: Seq) -> None:
        """Have a sequence whose caches are in doubt prefilled again."""
        seq.forget()
        seq.status = Status.ADMITTED

    def retire(self, seq: Seq) -> None:
        if seq in self.waiting:
            self.waiting.remove(seq)
        elif seq in self.running:
            self.running.remove(seq)
            if self._adapters:
                self._adapters.touch(seq.request.adapters)
            if seq.finish_reason != "error":
                self.prefix_cache.insert(seq, self.room, self._needed([seq]))

    def _needed(self, seqs: list[Seq], growth: int = 0) -> int:
        sizes = (len(seq.tokens) + min(growth, seq.output.remaining) for seq in seqs)
        return sum(map(self._memory.needed, sizes))

    @property
    def _held_adapters(self) -> int:
        adapters = self._adapters
        return (
            adapters.bytes_of({*adapters.used_at, *_adapters_of(self.running)}) if adapters else 0
        )

    def _for_adapters(self, seqs: list[Seq]) -> int:
        return self._adapters.bytes_of(_adapters_of(seqs)) if self._adapters else 0

    def _for_tower(self, seqs: list[Seq]) -> int:
        tiles = [t for seq in seqs if seq.images for t in seq.images.tiles_from(seq.num_computed)]
        return self._tower.needed(tiles) if self._tower else 0

    def _to_prefill(self, seq: Seq) -> int:
        is_new = seq.status is Status.ADMITTED
        return seq.num_uncomputed - (self.prefix_cache.reusable(seq, self.running) if is_new else 0)


def _adapters_of(seqs: list[Seq]) -> set[str]:
    return {name for seq in seqs for name in seq.request.adapters}
