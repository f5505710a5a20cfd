"""Drafters that feed their own output back in, and so run once for each level of the tree."""

from abc import abstractmethod
from collections.abc import Sequence

import mlx.core as mx

from ....backends import Backend
from ....models import Segment
from ....models.passes import Pass
from ....tree import Tree
from ...builder import Node
from ..interface import Ask
from .context import AuxContext, HiddenStateDrafter


class LevelDrafter(HiddenStateDrafter):
    """Row t of the context pairs the target's hidden state t with token t + 1.

    So the root's row is the last uncomputed one. A guess's row takes its parent's output instead.
    """

    breadth = 4
    _backend: Backend

    @abstractmethod
    def _forward(self, hidden: mx.array, current: Pass) -> mx.array:
        """The outputs of a pass's rows, from their hidden inputs. Both are [1, rows, width]."""

    @abstractmethod
    def _offer(self, asks: Sequence[Ask], outputs: mx.array) -> None:
        """Give each node its guesses, from its row of `outputs`."""

    def _fold(self, aux_states: mx.array) -> mx.array:
        """From the target's hidden states to hidden inputs."""
        return aux_states

    def step(self, asks: Sequence[Ask]) -> None:
        contexts: list[AuxContext] = [seq.drafting[self.name] for seq, _ in asks]
        # Another source's guesses come in runs. Their tokens are known, so no level needs a wait.
        while work := [w for w in map(self._next_level, asks, contexts) if w]:
            segments, inputs, levels = zip(*work, strict=True)
            for (context, nodes), y in zip(levels, self._run(segments, inputs), strict=True):
                for index, node in enumerate(nodes, -len(nodes)):
                    context.grown[node] = (context.cache.rows + index, y[index][None])

        outputs = [c.grown[n][1] for c, ask in zip(contexts, asks, strict=True) for n in ask.nodes]
        self._offer(asks, mx.concatenate(outputs))

    def _next_level(
        self, ask: Ask, context: AuxContext
    ) -> tuple[Segment, mx.array, tuple[AuxContext, list[Node]]] | None:
        """The nodes whose parents have run, with their segment and their hidden inputs."""
        grown = context.grown
        ready = [n for n in ask.nodes if n not in grown and (not n.parent or n.parent in grown)]
        if not ready:
            return None
        guesses = [(node.token, grown[node.parent]) for node in (*grown, *ready) if node.parent]
        trunk = Tree.chain(ask.seq.tokens[context.cache.length + 1 :])
        tree = Tree(
            (*trunk.tokens, *(token for token, _ in guesses)),
            (*trunk.parents, *(row for _, (row, _) in guesses)),
        )
        context.num_computed = len(trunk)
        inputs = [y for _, (_, y) in guesses[-len(ready) :]] or [self._fold(context.uncomputed)]
        return Segment(context.cache, tree, len(ready)), mx.concatenate(inputs), (context, ready)

    def compute(self, context: AuxContext, tokens: Sequence[int], count: int) -> None:
        following = Tree.chain(tokens[context.cache.length + 1 :][:count])
        hidden = self._fold(context.uncomputed[:count])
        self._run([Segment(context.cache, following, outputs=0)], [hidden])

    def _run(self, segments: Sequence[Segment], inputs: Sequence[mx.array]) -> list[mx.array]:
        current = Pass(segments, self._backend)
        hidden = mx.concatenate(list(inputs))[None]
        return current.finish(self._forward(hidden, current))
