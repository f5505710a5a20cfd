"""Who runs, who waits, and what is kept of those who have finished."""

from collections import deque
from collections.abc import Callable, Collection
from itertools import pairwise

from ..cache.prefixes import Hit, PrefixStore, as_array
from ..request import ms_since
from ..seq import Seq, Status
from .memory import Memory

HEADROOM = 256  # tokens that all must be able to grow by before another sequence joins
MIN_REUSE = 8  # tokens; fewer are quicker to compute than to copy
CLOSE = 4  # special tokens no farther apart than this belong to one boundary


class Scheduler:
    """First come, first served, within the batch size and the memory for caches.

    When memory runs short, parked sequences go first. Then new requests wait. As a last resort the
    youngest running sequence gives up its caches and goes back to the head of the queue. It
    prefills its tokens again later, and its reply is the same.
    """

    def __init__(
        self,
        max_batch: int,
        memory: Memory,
        catch_up: Callable[[Seq], None],
        boundaries: Collection[int],
    ) -> None:
        """`catch_up` flushes a sequence and brings its drafters up to date.

        `boundaries` are the tokens that separate messages, if caches need snapshots there.
        """
        self.waiting: deque[Seq] = deque()
        self.running: list[Seq] = []
        self.prefixes = PrefixStore()
        self.preemptions = 0
        self._max_batch = max_batch
        self._memory = memory
        self._catch_up = catch_up
        self._boundaries = boundaries
        self._turn = 0

    def schedule(self) -> None:
        while len(self.running) > 1 and self._needed(self.running) > self._memory.for_caches:
            self.waiting.appendleft(seq := self.running.pop())
            seq.status = Status.WAITING
            seq.forget()
            self.preemptions += 1
        while self.waiting and len(self.running) < self._max_batch:
            needed = self._needed([*self.running, self.waiting[0]], HEADROOM)
            if self.running and needed > self._memory.for_caches:
                break
            self.running.append(seq := self.waiting.popleft())
            seq.timings.queue_ms = seq.timings.queue_ms or ms_since(seq.request.arrival)
            seq.status = Status.ADMITTED
        self._evict()

    def next_to_prefill(self) -> Seq | None:
        """The oldest prompt and the shortest take turns, so neither kind holds up the other."""
        prefilling = [seq for seq in self.running if seq.is_prefilling]
        if not prefilling:
            return None
        self._turn += 1
        return (
            prefilling[0]
            if self._turn % 2 or not prefilling[1:]
            else min(prefilling, key=self._to_prefill)
        )

    def start_prefill(self, seq: Seq) -> None:
        """Go on from the longest stored prefix, and plan where to leave snapshots for others.

        This waits for the sequence's first turn, as others may prefill part of it until then.
        """
        if seq.status is not Status.ADMITTED:
            return
        seq.status = Status.RUNNING
        hit, owner = self._find(seq)
        if hit.prefix and hit.length >= MIN_REUSE and not seq.scores_prompt:
            if owner:
                self._catch_up(owner)
            seq.resume(hit.prefix, hit.prefix.resumable(hit.length))
            self.prefixes.used(hit.prefix, seq.num_computed)
        if self._boundaries:
            wanted = {*self._message_boundaries(seq), hit.shared}
            seq.snapshot_at = sorted(at for at in wanted if at >= seq.num_computed + MIN_REUSE)
        self._evict()

    def retire(self, seq: Seq) -> None:
        if seq in self.waiting:
            self.waiting.remove(seq)
        elif seq in self.running:
            self.running.remove(seq)
            if seq.finish_reason != "error" and seq.num_computed >= MIN_REUSE:
                self._catch_up(seq)
                seq.trim()
                self.prefixes.park(seq.as_prefix())
                self._evict()

    def _needed(self, seqs: list[Seq], growth: int = 0) -> int:
        sizes = (len(seq.tokens) + min(growth, seq.output.remaining) for seq in seqs)
        return sum(map(self._memory.needed, sizes))

    def _evict(self) -> None:
        started = [seq for seq in self.running if seq.status is not Status.ADMITTED]
        spare = self._memory.for_caches - self._needed(started)
        while self.prefixes and self.prefixes.nbytes > spare:
            self.prefixes.evict()

    def _to_prefill(self, seq: Seq) -> int:
        return seq.num_uncomputed - (
            self._find(seq)[0].length if seq.status is Status.ADMITTED else 0
        )

    def _find(self, seq: Seq) -> tuple[Hit, Seq | None]:
        """The best hit among parked and running sequences, and its owner if that is running."""
        owners = {other.as_prefix(): other for other in self.running if other.num_computed}
        hit = self.prefixes.find(as_array(seq.tokens), owners)
        return hit, owners.get(hit.prefix) if hit.prefix else None

    def _message_boundaries(self, seq: Seq) -> list[int]:
        """Where later prompts tend to part from this one.

        Another conversation shares the first message. An edit or a retry replaces the last. And the
        next turn repeats the reply in another form, if the template drops its thinking.
        """
        prompt = seq.request.prompt
        ends = [end for end in range(MIN_REUSE, len(prompt)) if prompt[end - 1] in self._boundaries]
        ends = [
            end for end, following in pairwise([*ends, 2 * len(prompt)]) if following - end > CLOSE
        ]
        return ends[:1] + ends[-2:]
