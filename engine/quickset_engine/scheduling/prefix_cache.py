"""Moves sequences into the prefix store and out of it, within the memory that the batch leaves."""

import logging
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

from ..cache.interface import evaluate_by_layer
from ..cache.prefix import Prefix
from ..cache.prefixes import PrefixStore
from ..cache.saving import Turn
from ..seq import Seq, States

log = logging.getLogger(__name__)

MIN_REUSE = 8  # tokens; fewer are quicker to compute than to copy
CLOSE = 4  # special tokens no farther apart than this belong to one boundary


class Whole(NamedTuple):
    prefix: Prefix
    states: States
    nbytes: int


class PrefixCache:
    """Finished sequences are kept as blocks. The latest also stays whole, to spare it a copy."""

    def __init__(
        self, store: PrefixStore, catch_up: Callable[[Seq], None], boundaries: Collection[int]
    ) -> None:
        """`catch_up` flushes a sequence and brings its drafters up to date.

        `boundaries` are the tokens that separate messages.
        """
        self.store = store
        self._catch_up = catch_up
        self._boundaries = boundaries
        self._latest: Whole | None = None

    @property
    def nbytes(self) -> int:
        return self.store.nbytes + (self._latest.nbytes if self._latest else 0)

    def shrink(self, room: int) -> None:
        if self.nbytes > room:
            self._latest = None
            self.store.shrink(room)

    def reusable(self, seq: Seq, running: Sequence[Seq]) -> int:
        """Estimate how many tokens `resume` would find in memory."""
        prefix = seq.prefix(_reusable(seq))
        shared = (prefix.shared_with(other.prefix(other.num_computed)) for other in running)
        return max(self.store.find(prefix).length, *shared)

    def resume(self, seq: Seq, running: Sequence[Seq], room: int, nbytes: int) -> None:
        """Go on from the longest stored or running prefix, and plan snapshots for others.

        The sequence will take `nbytes` of `room`.
        """
        store, whole, limit = self.store, seq.prefix(), _reusable(seq)
        prefix = whole.until(limit)
        for other in running:
            self._share(other, prefix, room)
        hit, missing = store.find(prefix), store.find_on_disk(whole, limit)
        if not missing and (states := self._take_latest(prefix, hit.length)):
            seq.take_over(states)
            store.use(hit)
        elif missing or hit.length >= MIN_REUSE:
            self.shrink(max(room - nbytes, min(room, store.nbytes)))
            while missing and not store.load(whole, missing, room):
                missing = store.find_on_disk(whole, limit)
            if (hit := store.find(prefix)).length >= MIN_REUSE:
                store.use(hit)
                tensors = store.assemble(hit, seq.capacity)
                self.shrink(room - nbytes)
                evaluate_by_layer([tensors])
                seq.resume(hit.length, tensors)
        self.shrink(room - nbytes)
        if store.needs_snapshots:
            wanted = {*self._message_boundaries(seq), hit.shared}
            wanted = {at for at in wanted if not (seq.images and seq.images.splits(at))}
            seq.snapshot_at = sorted(at for at in wanted if at >= seq.num_computed + MIN_REUSE)

    def snapshot(self, seq: Seq, ends_reply: bool = False) -> None:
        """Store a snapshot of a sequence that has caught up."""
        if seq.is_cacheable:
            self.store.add_snapshot(seq.prefix(seq.num_computed), seq.snapshot, ends_reply)

    def insert(self, seq: Seq, room: int, nbytes: int) -> None:
        """Store a sequence that has left the batch. Its `nbytes` are part of `room` again."""
        try:
            if seq.num_computed >= MIN_REUSE:
                self._insert(seq, room, nbytes)
        except Exception:
            log.exception("A sequence could not be cached")
            self.shrink(0)
        seq.forget()
        self.shrink(room)

    def _insert(self, seq: Seq, room: int, nbytes: int) -> None:
        self._catch_up(seq)
        self.snapshot(seq, ends_reply=True)
        if not seq.is_cacheable:
            return
        prefix, self._latest = seq.prefix(seq.num_computed), None
        blocks = self.store.add_blocks(prefix, seq.slots)
        if self.store.nbytes + nbytes <= room:
            self._latest = Whole(prefix, seq.states, nbytes)
        seq.forget()
        evaluate_by_layer(blocks)
        durable, edges = prefix.until(seq.request.disk_tokens), self._message_boundaries(seq)[::-1]
        turn = Turn(durable, edges, len(seq.request.prompt), seq.cached_tokens)
        self.store.end_turn(prefix, turn)

    def _take_latest(self, prefix: Prefix, length: int) -> States | None:
        """Give away the latest sequence's states, if they are those of a prefix at this length."""
        latest = self._latest
        if not (latest and len(latest.prefix) == length == latest.prefix.shared_with(prefix)):
            return None
        if latest.prefix.scope != prefix.scope:  # its drafters have read beyond the opening
            return None
        self._latest = None
        return latest.states

    def _share(self, owner: Seq, prefix: Prefix, room: int) -> None:
        """Store as much of a running sequence as a prefix repeats and may use."""
        theirs = owner.prefix(owner.num_computed)
        shared = prefix.shared_with(theirs)
        if shared >= MIN_REUSE and shared >= self.store.find(prefix).shared + MIN_REUSE:
            self._catch_up(owner)
            if shared == owner.num_computed and self.store.needs_snapshots:
                self.snapshot(owner)
            if owner.is_cacheable:
                blocks = self.store.add_blocks(theirs.until(shared), owner.slots)
                self.shrink(room)
                evaluate_by_layer(blocks)

    def _message_boundaries(self, seq: Seq) -> list[int]:
        """Find where later prompts tend to part from this one.

        Another conversation shares the opening. An edit or a retry replaces the last. And the
        next turn repeats the reply in another form, if the template drops its thinking.
        """
        prompt = seq.request.prompt
        ends = [end for end in range(MIN_REUSE, len(prompt)) if prompt[end - 1] in self._boundaries]
        ends = [
            end for end, following in pairwise([*ends, 2 * len(prompt)]) if following - end > CLOSE
        ]
        opening = min(seq.request.opening, len(prompt) - 1)
        return [opening, *(end for end in ends[:1] + ends[-2:] if end > opening + CLOSE)]


def _reusable(seq: Seq) -> int:
    """Count the tokens that may come from a cache. The last is computed again, for its logits."""
    return 0 if seq.scores_prompt else len(seq.tokens) - 1
