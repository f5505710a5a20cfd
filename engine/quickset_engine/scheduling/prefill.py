"""Prefills a prompt in chunks, each of which is a chain that is accepted whole."""

from dataclasses import replace

import mlx.core as mx

from ..backends import Backend
from ..models import Segment
from ..request import Update, ms_since
from ..sampling.logprobs import measure
from ..seq import Seq
from ..tree import MAX_ROWS, Tree
from .memory import Memory


class Chunk:
    """A chunk rides in a round's pass if there is one, and else has a pass of its own."""

    def __init__(self, seq: Seq, memory: Memory, hurried: bool, started: float) -> None:
        self.seq = seq
        self._started = started
        self._first = first = seq.num_computed
        rows = Chunk.rows_for(seq, memory, hurried)
        self.is_last = rows == seq.num_uncomputed
        outputs = rows if seq.scores_prompt else int(self.is_last)
        tokens = seq.tokens[first : first + rows]
        self.segment = (
            seq.images.segment(seq.cache, tokens, first, outputs, seq.request.scope)
            if seq.images
            else Segment(seq.cache, Tree.chain(tokens), outputs, is_prefill=True)
        )
        self.segment = replace(self.segment, prefill_end=len(seq.tokens))
        self.logits: mx.array | None = None

    @staticmethod
    def rows_for(seq: Seq, memory: Memory, hurried: bool) -> int:
        first = seq.num_computed
        end = seq.snapshot_at[0] if seq.snapshot_at else len(seq.tokens)
        rows = memory.prefill_rows(first, end - first, hurried)
        rows = min(rows, MAX_ROWS) if seq.scores_prompt else rows  # memory allows so many logits
        return seq.images.chunk_end(first, first + rows) - first if seq.images else rows

    def accept(self, backend: Backend, logits: mx.array) -> None:
        seq, first, rows = self.seq, self._first, len(self.segment.tree)
        if seq.scores_prompt and (following := seq.tokens[first + 1 : first + rows + 1]):
            seq.prompt_logprobs[first:] = measure(
                backend, logits[: len(following)], following, seq.request.logprobs or 0
            )
        seq.pend_path = list(range(rows))

    def clock(self) -> None:
        timings = self.seq.timings
        timings.prefill_ms += ms_since(self._started)
        timings.ttft_ms = timings.ttft_ms or self.is_last * ms_since(self.seq.request.arrival)

    def progress(self) -> list[Update]:
        """Report how far prefill has got, to a request that asks and has no token yet."""
        seq = self.seq
        if not seq.request.progress or seq.reply:
            return []
        timings, done = replace(seq.timings), seq.num_computed
        return [Update([], "", 0, timings, None, seq.cached_tokens, prefilled_tokens=done)]
