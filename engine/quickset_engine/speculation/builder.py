"""Merges every drafter's guesses for one round, and builds the best tree from them."""

import heapq
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..sampling.grammar import Guide
from ..tree import MAX_ROWS, Path, Tree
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
        self.logits: dict[str, float] = {}  # each one's latest logit q
        self.evidence = 0.0  # those, summed
        self.p = 1.0  # calibrated: the chance of acceptance if the parent is accepted
        self.score = 1.0  # the product of p along the path, as of the last `best`
        self.asked: list[str] = []  # sources that have had their say about the children
        self.offers: list[tuple[str, Offer]] = []  # not opened yet
        self.children: dict[int, Node] = {}
        self.ranked: list[Node] = []
        self.is_forced = False  # the grammar allows no other token here
        self.reach = MAX_ROWS  # of a root: how deep its tree is likely to go, at most

    @property
    def path(self) -> Path:
        return (*self.parent.path, self.token) if self.parent else ()

    def offer(self, source: str, offer: Offer) -> None:
        """A source that learns better may offer again. Its later q for a token then counts."""
        if source not in self.asked:
            self.asked.append(source)
        self.offers.append((source, offer))


class Draft:
    """All that is guessed about what follows one sequence's anchor.

    No offer is trusted: whatever a drafter says or raises, the tree is one that can be verified.
    """

    def __init__(
        self,
        anchor: int,
        calibration: Calibration,
        max_depth: int,
        chain: bool = False,
        guide: Guide | None = None,
        vocab: int = sys.maxsize,
    ) -> None:
        self.root = Node(anchor, None)
        self.max_depth = max_depth
        self._calibration = calibration
        self._width = 1 if chain else None
        self._guide = guide
        self._vocab = vocab
        self.failures: dict[str, Exception] = {}  # by the source whose offer raised it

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
            while frontier and not self._can_verify(frontier[0][2]):
                heapq.heappop(frontier)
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
        allowed = self._guide.allowed(node.path)[: self._vocab] if self._guide else None
        if allowed is not None and not node.children and np.count_nonzero(allowed) == 1:
            token = int(allowed.argmax())
            node.children[token] = child = Node(token, node)
            child.is_forced = True
        for source, offer in node.offers:
            for token, evidence, more in self._open(source, offer):
                if allowed is not None and not allowed[token]:
                    continue
                child = node.children.get(token) or node.children.setdefault(
                    token, Node(token, node)
                )
                child.logits[source] = evidence
                child.sources, child.evidence = tuple(child.logits), sum(child.logits.values())
                if more and source not in child.asked:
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
        blind = list(itertools.islice(self._blind(), padding))
        return Tree(
            (self.root.token, *(node.token for node in nodes), *blind),
            (-1, *(rows[node.parent] for node in nodes), *[0] * len(blind)),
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

    def _open(self, source: str, offer: Offer) -> list[tuple[int, float, Offer | None]]:
        """Those of its guesses that are tokens of the target's, each with its logit q."""
        try:
            return [
                (operator.index(token), logit(q), more)
                for token, q, more in itertools.islice(offer(), MAX_ROWS)
                if 0 <= token < self._vocab
            ]
        except Exception as error:
            self.failures[source] = error
            return []

    def _can_verify(self, node: Node) -> bool:
        return not self._guide or self._guide.can_verify(node.path)

    def _blind(self) -> Iterator[int]:
        """Under a grammar they are tokens that it forbids, since those need no mask."""
        allowed = self._guide.allowed(())[: self._vocab] if self._guide else None
        tokens = range(self._vocab) if allowed is None else map(int, np.flatnonzero(~allowed))
        return (token for token in tokens if token not in self.root.children)

    def _curve(self, parent: Node, child: Node) -> Curve:
        disputed = len(child.sources) < len(parent.asked)
        return self._calibration.curve(child.sources, disputed, child.depth)
