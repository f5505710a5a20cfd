"""Notices a drafter that is hardly ever right. The replies would never show it."""

import logging
from collections import Counter

from ..builder import Node

log = logging.getLogger(__name__)

MIN_ROUNDS = 16
MIN_SHARE = 0.05


class Watch:
    """Counts the rounds in which a drafter had the very next token among its guesses."""

    def __init__(self, names: list[str]) -> None:
        self._names = set(names)
        self._rounds: Counter[str] = Counter()
        self._hits: Counter[str] = Counter()

    def observe(self, root: Node, token: int) -> None:
        right = root.children[token].sources if token in root.children else ()
        for name in self._names.intersection(root.asked):
            self._rounds[name] += 1
            self._hits[name] += name in right
            rounds, hits = self._rounds[name], self._hits[name]
            if rounds >= MIN_ROUNDS and hits < MIN_SHARE * rounds:
                self._names.remove(name)
                log.warning(
                    "The %s drafter guessed the next token in only %d of %d rounds. Replies are"
                    " unaffected, but was it trained for this model?",
                    *(name, hits, rounds),
                )
