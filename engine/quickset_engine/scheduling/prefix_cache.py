"""Moves sequences into the prefix store and out of it, within the memory that the batch leaves."""

import logging
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

from ..cache.blocks import Tokens, shared_length
from ..cache.interface import evaluate_by_layer
from ..cache.prefixes import PrefixStore
from ..seq import Seq, States

log = logging.getLogger(__name__)

MIN_REUSE = 8  # tokens; fewer are quicker to compute than to copy
CLOSE = 4  # special tokens no farther apart than this belong to one boundary


class Whole(NamedTuple):
    tokens: Tokens
    states: States
    nbytes: int


class PrefixCache:
    """Finished sequences are kept as blocks. The latest also stays whole, to spare it a copy."""

    def __init__(
        self, store: PrefixStore, catch_up: Callable[[Seq], None], boundaries: Collection[int]
    ) -> None:
        """`catch_up` flushes a sequence and brings its drafters up to date.

        `boundaries` are the tokens that separate messages, if some state needs snapshots there.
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
        """Estimate how many tokens `resume` would find."""
        tokens = _sought(seq)
        shared = (shared_length(tokens, other.identity(other.num_computed)) for other in running)
        return max(self.store.find(tokens).length, *shared)

    def resume(self, seq: Seq, running: Sequence[Seq], room: int, nbytes: int) -> None:
        """Go on from the longest stored or running prefix, and plan snapshots for others.

        The sequence will take `nbytes` of `room`.
        """
        tokens = _sought(seq)
        self.store.tiers.rescan()
        for other in running:
            self._share(other, tokens, room)
        hit = self.store.find(tokens)
        latest = self._latest
        if latest and len(latest.tokens) == hit.length == shared_length(latest.tokens, tokens):
            seq.take_over(latest.states)
            self._latest = None
            self.store.use(hit)
        elif hit.length >= MIN_REUSE:
            del latest
            self.shrink(max(room - nbytes, min(room, self.store.nbytes)))
            while hit.length >= MIN_REUSE and not self.store.fetch(hit, room):
                hit = self.store.find(tokens)
            if hit.length >= MIN_REUSE:
                tensors = self.store.assemble(hit, seq.capacity)
                self.shrink(room - nbytes)
                evaluate_by_layer([tensors])
                seq.resume(hit.length, tensors)
        self.shrink(room - nbytes)
        if self._boundaries:
            wanted = {*self._message_boundaries(seq), hit.shared}
            wanted = {at for at in wanted if not (seq.images and seq.images.splits(at))}
            seq.snapshot_at = sorted(at for at in wanted if at >= seq.num_computed + MIN_REUSE)

    def snapshot(self, seq: Seq, ends_reply: bool = False) -> None:
        """Store a snapshot of a sequence that has caught up."""
        if seq.is_cacheable:
            self.store.add_snapshot(seq.identity(seq.num_computed), seq.snapshot, ends_reply)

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
        tokens, self._latest = seq.identity(seq.num_computed), None
        blocks = self.store.add_blocks(tokens, seq.slots)
        if self.store.nbytes + nbytes <= room:
            self._latest = Whole(tokens, seq.states, nbytes)
        seq.forget()
        evaluate_by_layer(blocks)
        self.store.end_turn(tokens, seq.cached_tokens)

    def _share(self, owner: Seq, tokens: Tokens, room: int) -> None:
        """Store as much of a running sequence as `tokens` repeats."""
        shared = shared_length(tokens, owner.identity(owner.num_computed))
        if shared >= MIN_REUSE and shared >= self.store.find(tokens).shared + MIN_REUSE:
            self._catch_up(owner)
            if shared == owner.num_computed and self._boundaries:
                self.snapshot(owner)
            if owner.is_cacheable:
                blocks = self.store.add_blocks(tokens[:shared], owner.slots)
                self.shrink(room)
                evaluate_by_layer(blocks)

    def _message_boundaries(self, seq: Seq) -> list[int]:
        """Find where later prompts tend to part from this one.

        Another conversation shares the first message. An edit or a retry replaces the last. And the
        next turn repeats the reply in another form, if the template drops its thinking.
        """
        prompt = seq.request.prompt
        ends = [end for end in range(MIN_REUSE, len(prompt)) if prompt[end - 1] in self._boundaries]
        ends = [
            end for end, following in pairwise([*ends, 2 * len(prompt)]) if following - end > CLOSE
        ]
        return ends[:1] + ends[-2:]


def _sought(seq: Seq) -> Tokens:
    """Return the tokens to look up. The last is always computed again, for its logits."""
    return seq.identity(0 if seq.scores_prompt else len(seq.tokens) - 1)
