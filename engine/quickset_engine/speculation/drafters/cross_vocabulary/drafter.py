"""A draft model with another vocabulary. It reads the target's text with its own tokenizer."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import accumulate, chain
from typing import Any, cast

import mlx.core as mx
import numpy as np

from ....backends import Backend
from ....checkpoints import Checkpoint
from ....models import Model, Segment
from ....seq import Seq
from ...builder import Node
from ..draft_model import GUESS_ROWS, ModelDrafter
from ..interface import Ask
from ..window import Window
from .alignment import Alignment, Row
from .boundaries import BoundaryPrior
from .spelling import Spelling

CANDIDATES = 8  # per row


class CrossVocabularyDrafter(ModelDrafter):
    def __init__(
        self, model: Model, backend: Backend, draft: Checkpoint, target: Checkpoint
    ) -> None:
        super().__init__(model, backend, draft.vocab, draft.context)
        self._ours = Spelling(draft.vocabulary)
        self._theirs = Spelling(target.vocabulary)
        self._ends = _end_texts(draft, target)
        self._start = draft.tokenizer.bos_token_id or draft.tokenizer.eos_token_id
        self._stages = lru_cache(4096)(partial(_stages, self._ours, self._theirs))
        self._alignments: dict[Window, Alignment] = {}  # of this round

    def footprint(self, tokens: int, rows: int) -> int:
        """It may take several of its own tokens for each of the target's."""
        return super().footprint(4 * tokens, rows) + GUESS_ROWS * self._vocab * 4

    def step(self, asks: Sequence[Ask]) -> None:
        if asks[0].nodes[0].parent is None:
            for alignment in self._alignments.values():
                alignment.rows.clear()  # the last round's nodes refer to it, and die late
            self._alignments = {seq.drafting[self.name]: self._begin(seq) for seq, _ in asks}
        self._compute(asks)
        for seq, nodes in asks:
            alignment = self._alignments[seq.drafting[self.name]]
            for node in dict.fromkeys(chain.from_iterable(map(self._affected, nodes))):
                allowed = seq.sampler.guide.allowed(node.path) if seq.sampler.guide else None
                node.offer(self.name, partial(alignment.guesses, node.path, allowed))

    def _affected(self, node: Node) -> Iterator[Node]:
        """Yield a node, and each ancestor whose text down to the node may begin a longer token."""
        yield node
        text = b""
        while node.parent and self._theirs.goes_on(text := self._theirs.pieces[node.token] + text):
            yield (node := node.parent)

    def _compute(self, asks: Sequence[Ask]) -> None:
        """Run one pass, for all the rows that these nodes need and that no earlier step ran."""
        segments, owners = [], []
        for seq, nodes in asks:
            window: Window = seq.drafting[self.name]
            alignment = self._alignments[window]
            room = GUESS_ROWS - len(alignment.rows)
            needs = [path for node in nodes for path in alignment.needs(node.path)]
            if paths := window.grow(needs, room):
                segments.append(Segment(window.cache, self._known(window.tree), len(paths)))
                owners.append((alignment, paths))
        if not segments:
            return
        outputs = [logits.astype(mx.float32) for logits in self._model.forward(segments)]
        tables = [self._backend.top(logits, CANDIDATES) for logits in outputs]
        mx.eval(outputs, tables)
        for (alignment, paths), logits, table in zip(owners, outputs, tables, strict=True):
            ids, ps = (cast(list[list[Any]], column.tolist()) for column in table)
            for path, row, *best in zip(paths, np.asarray(logits), ids, ps, strict=True):
                alignment.rows[path] = Row(row, list(zip(*best, strict=True)))

    def _read(self, window: Window, tokens: list[int]) -> None:
        """The last few tokens stay in the tail, if the text may go on inside one of them."""
        ours, text_of = self._ours, self._theirs.vocabulary.bytes_of
        text = b"".join([self._ends.get(token) or text_of(token) for token in tokens])
        own = ours.cut(ours.text(window.tail) + text)
        settled = ours.settled(own)
        window.tokens += own[:settled] or [self._start] * (not window.tokens)
        window.tail = own[settled:]

    def _begin(self, seq: Seq) -> Alignment:
        boundaries = BoundaryPrior(seq.tokens, self._stages)
        tail = self._ours.text(seq.drafting[self.name].tail)
        spellings = self._ours, self._theirs
        return Alignment(*spellings, tail, seq.tokens[-1], len(seq.tokens), seq.sampler, boundaries)


def _stages(ours: Spelling, theirs: Spelling, token: int) -> list[bytes]:
    """Return the text after each of the draft model's tokens that spell one of the target's."""
    return list(accumulate(ours.pieces[own] for own in ours.cut(theirs.pieces[token])))


def _end_texts(draft: Checkpoint, target: Checkpoint) -> dict[int, bytes]:
    """Spell the target's end of a turn as the draft model's. No other control token has a twin."""
    return dict.fromkeys(target.tokenizer.eos_token_ids, (draft.tokenizer.eos_token or "").encode())
