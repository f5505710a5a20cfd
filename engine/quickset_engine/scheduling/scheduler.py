"""Who runs, who waits, and what is kept of those who have finished."""

from collections import deque
from collections.abc import Callable, Collection
from itertools import pairwise

from ..cache.prefixes import Match, PrefixStore, as_array
from ..request import ms_since
from ..seq import Seq
from .memory import Memory

HEADROOM = 256  # tokens that all must be able to grow by before another sequence joins
MIN_REUSE = 8  # tokens; fewer are quicker to read than to copy
CLOSE = 4  # special tokens no farther apart than this belong to one boundary


class Scheduler:
    """First come, first served, within the batch size and the memory for caches.

    When memory runs short, parked sequences go first. Then new requests wait. As a last resort the
    youngest running sequence gives up its caches and goes back to the head of the queue. It reads
    its tokens again later, and its reply is the same.
    """

    def __init__(
        self,
        max_batch: int,
        memory: Memory,
        settle: Callable[[Seq], None],
        boundaries: Collection[int],
    ) -> None:
        """`settle` flushes a sequence and brings its drafters up to date.

        `boundaries` are the tokens that separate messages, if caches need marks there.
        """
        self.waiting: deque[Seq] = deque()
        self.running: list[Seq] = []
        self.prefixes = PrefixStore()
        self.preemptions = 0
        self._max_batch = max_batch
        self._memory = memory
        self._settle = settle
        self._boundaries = boundaries
        self._turn = 0
        self._unstarted: set[Seq] = set()  # running, but yet to look for a prefix

    def schedule(self) -> None:
        while len(self.running) > 1 and self._needed(self.running) > self._memory.for_caches:
            self.waiting.appendleft(seq := self.running.pop())
            self._unstarted.discard(seq)
            seq.forget()
            self.preemptions += 1
        while self.waiting and len(self.running) < self._max_batch:
            needed = self._needed([*self.running, self.waiting[0]], HEADROOM)
            if self.running and needed > self._memory.for_caches:
                break
            self.running.append(seq := self.waiting.popleft())
            seq.timings.queue_ms = seq.timings.queue_ms or ms_since(seq.request.arrival)
            self._unstarted.add(seq)
        self._evict()

    def next_to_read(self) -> Seq | None:
        """The oldest prompt and the shortest take turns, so neither kind holds up the other."""
        reading = [seq for seq in self.running if seq.is_prefilling]
        if not reading:
            return None
        self._turn += 1
        return reading[0] if self._turn % 2 or not reading[1:] else min(reading, key=self._to_read)

    def begin_reading(self, seq: Seq) -> None:
        """Go on from the longest stored prefix, and plan where to leave marks for others.

        This waits for the sequence's first turn, as others may read part of its prompt until then.
        """
        if seq not in self._unstarted:
            return
        self._unstarted.remove(seq)
        match, owner = self._find(seq)
        if match.prefix and match.length >= MIN_REUSE and not seq.scores_prompt:
            if owner:
                self._settle(owner)
            seq.resume(match.prefix, match.prefix.resumable(match.length))
            self.prefixes.used(match.prefix, seq.num_read)
        if self._boundaries:
            wanted = {*self._message_boundaries(seq), match.shared}
            seq.marks = sorted(at for at in wanted if at >= seq.num_read + MIN_REUSE)
        self._evict()

    def retire(self, seq: Seq) -> None:
        if seq in self.waiting:
            self.waiting.remove(seq)
        elif seq in self.running:
            self.running.remove(seq)
            self._unstarted.discard(seq)
            if seq.finish_reason != "error" and seq.num_read >= MIN_REUSE:
                self._settle(seq)
                seq.cache = seq.cache.fork(seq.cache.length)  # without its room to grow
                seq.flush()
                self.prefixes.park(seq.as_prefix())
                self._evict()

    def _needed(self, seqs: list[Seq], growth: int = 0) -> int:
        sizes = (len(seq.tokens) + min(growth, seq.writer.remaining) for seq in seqs)
        return sum(map(self._memory.needed, sizes))

    def _evict(self) -> None:
        started = [seq for seq in self.running if seq not in self._unstarted]
        spare = self._memory.for_caches - self._needed(started)
        while self.prefixes and self.prefixes.nbytes > spare:
            self.prefixes.evict()

    def _to_read(self, seq: Seq) -> int:
        return seq.num_unread - (self._find(seq)[0].length if seq in self._unstarted else 0)

    def _find(self, seq: Seq) -> tuple[Match, Seq | None]:
        """The best match among parked and running sequences, and its owner if that is running."""
        owners = {other.as_prefix(): other for other in self.running if other.num_read}
        match = self.prefixes.find(as_array(seq.tokens), owners)
        return match, owners.get(match.prefix) if match.prefix else None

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
