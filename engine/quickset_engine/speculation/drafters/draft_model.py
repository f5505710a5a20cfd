"""A smaller model with the target's vocabulary, which grows the tree one level per step."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import mlx.core as mx

from ...backends import Backend
from ...models import Model, Segment
from ...seq import Seq
from ...tree import MAX_ROWS, Tree
from ..builder import Guess
from .interface import Ask
from .window import Window

CANDIDATES = 4  # per node
BACKLOG = 16  # uncomputed tokens that a round's first step takes in along the way
CHUNK = 192
# A window grows to WINDOW tokens. Then at most half is read afresh: its opening and its end.
WINDOW = 1536
GUESS_ROWS = 2 * MAX_ROWS  # of a round, at most


class ModelDrafter:
    name = "model"
    breadth = 6
    is_free = False
    is_trimmable = True

    def __init__(
        self, model: Model, backend: Backend, vocab: int, context: int = 2 * WINDOW
    ) -> None:
        """`vocab` is how many token ids it may read and guess, and `context` is its own."""
        self._model = model
        self._backend = backend
        self._vocab = vocab
        self._longest = max(12, min(WINDOW, context - GUESS_ROWS))
        self._afresh = self._longest // 2

    def new_state(self) -> Window:
        return Window(self._model.new_cache())

    def footprint(self, tokens: int, rows: int) -> int:
        return self._model.footprint(min(tokens, self._longest), min(max(rows, tokens), CHUNK))

    def catch_up(self, seq: Seq) -> None:
        window: Window = seq.drafting[self.name]
        affordable = min(self._afresh, seq.most_unread)
        opening, recent = affordable // 6, affordable - affordable // 6
        if len(unread := seq.text(window.num_read)) <= affordable:
            self._read(window, unread)
        else:
            window = seq.drafting[self.name] = self.new_state()
            self._read(window, seq.text(0)[:opening] + unread[-recent:])
        window.num_read = len(seq.tokens)
        window.commit()
        if len(window.tokens) > self._longest:
            del window.tokens[opening:-recent]
            window.cache = self._model.new_cache()
        cache = window.cache
        while len(uncomputed := window.tokens[cache.length : -1]) > BACKLOG:
            chunk = self._known(Tree.chain(uncomputed[:CHUNK]))
            self._model.forward([Segment(cache, chunk, outputs=0, is_prefill=True)])
            cache.commit(range(len(chunk)))
            cache.flush()

    def step(self, asks: Sequence[Ask]) -> None:
        segments = []
        for seq, nodes in asks:
            window: Window = seq.drafting[self.name]
            window.grow(node.path for node in nodes)
            segments.append(Segment(window.cache, self._known(window.tree), outputs=len(nodes)))
        tables = [
            self._backend.top(ask.scores(self._backend, logits[:, : self._vocab]), CANDIDATES)
            for ask, logits in zip(asks, self._model.forward(segments), strict=True)
        ]
        mx.eval(tables)
        for ask, table in zip(asks, tables, strict=True):
            ids, qs = (cast(list[list[Any]], column.tolist()) for column in table)
            for node, row_ids, row_qs in zip(ask.nodes, ids, qs, strict=True):
                node.offer(self.name, partial(map, Guess, row_ids, row_qs))

    def _read(self, window: Window, tokens: list[int]) -> None:
        window.tokens += tokens

    def _known(self, tree: Tree) -> Tree:
        """Either model may pad its vocabulary beyond the other's."""
        if max(tree.tokens) < self._vocab:
            return tree
        return Tree(
            tuple(token if token < self._vocab else 0 for token in tree.tokens), tree.parents
        )
