"""A smaller model with the target's vocabulary, which grows the tree one level per step."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import mlx.core as mx

from ...backends import Backend
from ...cache import Cache
from ...models import Model, Segment
from ...seq import Seq
from ...tree import Tree
from ..builder import Guess, Node
from .interface import Ask

CANDIDATES = 4  # per node
BACKLOG = 16  # uncomputed tokens that a round's first step takes in along the way
CHUNK = 256


class DraftState:
    """The draft model's view of one sequence: its history, and the tree that it has read so far."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.tree = Tree((), ())
        self.rows: dict[Node | None, int] = {}

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes

    def snapshot(self) -> None:
        self.cache.snapshot()

    def resumable(self, limit: int) -> int:
        return limit  # it reads again whatever it cannot go back to

    def fork(self, length: int) -> "DraftState":
        return DraftState(self.cache.fork(self.cache.resumable(length)))

    def commit(self, tokens: Sequence[int]) -> None:
        """Keep the rows that came true. The anchor runs again, since its logits are needed."""
        if self.tree:
            self.cache.commit(self.tree.follow(tokens[self.cache.length + 1 : -1]))
            self.tree, self.rows = Tree((), ()), {}

    def grow(self, tokens: Sequence[int], nodes: Sequence[Node]) -> Tree:
        """Add `nodes` to the tree. The root comes with any uncomputed tokens that lead up to it."""
        if not self.tree:
            self.tree = Tree.chain(tokens[self.cache.length : -1])
            self.rows = {None: len(self.tree) - 1}
        self.rows |= {node: row for row, node in enumerate(nodes, len(self.tree))}
        self.tree = Tree(
            (*self.tree.tokens, *(node.token for node in nodes)),
            (*self.tree.parents, *(self.rows[node.parent] for node in nodes)),
        )
        return self.tree


class ModelDrafter:
    name = "model"
    breadth = 6
    is_free = False

    def __init__(self, model: Model, backend: Backend, vocab: int) -> None:
        """`vocab` is how many token ids both models have: either may pad its own beyond that."""
        self._model = model
        self._backend = backend
        self._vocab = vocab
        self.rewinds = model.rewinds

    def new_state(self) -> DraftState:
        return DraftState(self._model.new_cache())

    def footprint(self, tokens: int, rows: int) -> int:
        return self._model.footprint(tokens, rows)

    def catch_up(self, seq: Seq) -> None:
        state: DraftState = seq.drafting[self.name]
        state.commit(seq.tokens)
        cache = state.cache
        while seq.num_computed - cache.length > BACKLOG:
            chunk = Tree.chain(
                seq.tokens[cache.length : min(cache.length + CHUNK, seq.num_computed)]
            )
            self._model.forward([Segment(cache, self._known(chunk), outputs=0, is_prefill=True)])
            cache.commit(range(len(chunk)))
            cache.flush()

    def step(self, asks: Sequence[Ask]) -> None:
        segments = []
        for seq, nodes in asks:
            state: DraftState = seq.drafting[self.name]
            tree = self._known(state.grow(seq.tokens, nodes))
            segments.append(Segment(state.cache, tree, outputs=len(nodes)))
        tables = []
        for (seq, nodes), logits in zip(asks, self._model.forward(segments), strict=True):
            # With the target's own noise, a draft model that agrees with it draws the same token.
            positions = [len(seq.tokens) + node.depth for node in nodes]
            paths = [node.path for node in nodes] if seq.sampler.needs_paths else ()
            scores = seq.sampler.scores(self._backend, logits[:, : self._vocab], positions, paths)
            tables.append(self._backend.top(scores, CANDIDATES))
        mx.eval(tables)
        for ask, table in zip(asks, tables, strict=True):
            ids, qs = (cast(list[list[Any]], column.tolist()) for column in table)
            for node, row_ids, row_qs in zip(ask.nodes, ids, qs, strict=True):
                node.offer(self.name, partial(map, Guess, row_ids, row_qs))

    def _known(self, tree: Tree) -> Tree:
        if max(tree.tokens) < self._vocab:
            return tree
        return Tree(
            tuple(token if token < self._vocab else 0 for token in tree.tokens), tree.parents
        )
