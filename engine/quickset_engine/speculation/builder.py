"""Merges every drafter's guesses for one round, and builds the best tree from them."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..grammar import Guide
from ..tree import Path, Tree
from .budget.calibration import Calibration, Curve, logit


class Guess(NamedTuple):
    token: int
    q: float  # the drafter's own P(token | parent)
    more: "Offer | None" = None  # what it expects after that token


# Called only if the builder gets that far, so a drafter may offer more than could ever be listed.
Offer = Callable[[], Iterable[Guess]]


class Node:
    """A guessed token. Sources that guess the same token after the same parent share the node."""

    def __init__(self, token: int, parent: "Node | None") -> None:
        self.token = token
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.sources: tuple[str, ...] = ()  # that guessed this token
        self.evidence = 0.0  # their logit q, summed
        self.p = 1.0  # calibrated: the chance of acceptance if the parent is accepted
        self.score = 1.0  # the product of p along the path, as of the last `best`
        self.asked: list[str] = []  # sources that have had their say about the children
        self.offers: list[tuple[str, Offer]] = []  # not opened yet
        self.children: dict[int, Node] = {}
        self.ranked: list[Node] = []
        self.is_forced = False  # the grammar allows no other token here

    @property
    def path(self) -> Path:
        return (*self.parent.path, self.token) if self.parent else ()

    def offer(self, source: str, offer: Offer) -> None:
        self.asked.append(source)
        self.offers.append((source, offer))


class Draft:
    """All that is guessed about what follows one sequence's anchor."""

    def __init__(
        self,
        anchor: int,
        calibration: Calibration,
        max_depth: int,
        chain: bool = False,
        guide: Guide | None = None,
    ) -> None:
        self.root = Node(anchor, None)
        self.max_depth = max_depth
        self._calibration = calibration
        self._width = 1 if chain else None
        self._guide = guide

    def best(self, count: int, floor: float = 0.0) -> list[Node]:
        """The `count` most probable nodes under the root, in order, down to a score of `floor`.

        No child outscores its parent. So parents come first, and each prefix of the list is the
        tree of its size with the most expected tokens.
        """
        order = itertools.count()
        frontier: list[tuple[float, int, Node]] = []
        nodes: list[Node] = []
        node = self.root
        while len(nodes) < count:
            for child in self.children(node)[: self._width]:
                child.score = node.score * child.p
                if child.score < floor:
                    break
                heapq.heappush(frontier, (-child.score, next(order), child))
            if not frontier:
                break
            node = heapq.heappop(frontier)[2]
            nodes.append(node)
        return nodes

    def children(self, node: Node) -> list[Node]:
        """A node's children, calibrated, the most probable first.

        Guesses that the grammar forbids are dropped, and a token that it forces needs no guess.
        """
        if not (node.offers or self._guide) or node.depth >= self.max_depth:
            return node.ranked
        allowed = self._guide.allowed(node.path) if self._guide else None
        if allowed is not None and not node.children and np.count_nonzero(allowed) == 1:
            token = int(allowed.argmax())
            node.children[token] = child = Node(token, node)
            child.is_forced = True
        for source, offer in node.offers:
            for token, q, more in offer():
                if allowed is not None and not allowed[token]:
                    continue
                child = node.children.get(token) or node.children.setdefault(
                    token, Node(token, node)
                )
                child.sources += (source,)
                child.evidence += logit(q)
                if more:
                    child.offer(source, more)
        node.offers.clear()
        for child in node.children.values():
            child.p = 1.0 if child.is_forced else self._curve(node, child).predict(child.evidence)
        if (total := sum(child.p for child in node.children.values())) > 1:
            for child in node.children.values():
                child.p /= total
        node.ranked = sorted(node.children.values(), key=lambda child: -child.p)
        return node.ranked

    def tree(self, nodes: Sequence[Node], padding: int = 0) -> Tree:
        """The root and `nodes` as rows, then `padding` blind guesses to fill a tile."""
        rows: dict[Node | None, int] = {None: -1}
        rows |= {node: row for row, node in enumerate([self.root, *nodes])}
        blind = (token for token in itertools.count() if token not in self.root.children)
        return Tree(
            (self.root.token, *(node.token for node in nodes), *itertools.islice(blind, padding)),
            (-1, *(rows[node.parent] for node in nodes), *[0] * padding),
        )

    def learn(self, emitted: Iterable[int]) -> None:
        """The target's token labels all children of an accepted node, verified or not."""
        self._guide = None  # it has moved on
        node = self.root
        for token in emitted:
            for child in self.children(node):
                if not child.is_forced:
                    self._curve(node, child).observe(child.evidence, child.token == token)
            if token not in node.children:
                return
            node = node.children[token]

    def _curve(self, parent: Node, child: Node) -> Curve:
        disputed = len(child.sources) < len(parent.asked)
        return self._calibration.curve(child.sources, disputed, child.depth)
