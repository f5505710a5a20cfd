"""Follows a reply through the text that its request predicted."""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Sequence

ORDERS = (3, 1)  # lengths of the indexed n-grams
NEARBY = 8  # places on each side of the last one that are tried, for each n-gram
SURE = 4  # a match this long is no accident
MEMORY = 32


class Prediction:
    """The reply's last `run` tokens are the ones before `tokens[place]`."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = tokens
        self.place = 0
        self.run = SURE  # both begin at the beginning
        self._sure_place = 0
        self._recent: deque[int] = deque(maxlen=MEMORY)
        self._accepted: set[int] = set()
        self._ends: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for order in ORDERS:
            for end in range(order, len(tokens) + 1):
                self._ends[tuple(tokens[end - order : end])].append(end)

    @property
    def accepted(self) -> int:
        """How many of its tokens the reply has used. Rounds and drafters have no say in that."""
        return len(self._accepted)

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._recent.append(token)
            if (
                self.run >= SURE
                and self.place < len(self.tokens)
                and self.tokens[self.place] == token
            ):
                self._accepted.add(self.place)
                self.place, self.run = self.place + 1, self.run + 1
            else:
                self._search()
            if self.run >= SURE:
                self._sure_place = self.place

    def _search(self) -> None:
        """After an edit, take the longest match. Among equals, the next one down the text."""
        recent, last = list(self._recent), self._sure_place
        matches = [(0, last)]
        for order in ORDERS:
            ends = self._ends.get(tuple(recent[-order:]), [])
            middle = bisect_left(ends, last)
            for end in ends[max(0, middle - NEARBY) : middle + NEARBY]:
                length, limit = 1, min(end, len(recent))
                while length < limit and self.tokens[end - 1 - length] == recent[-1 - length]:
                    length += 1
                matches.append((length, end))
        self.run, self.place = max(matches, key=lambda m: (m[0], m[1] > last, -abs(m[1] - last)))
        if self.run >= SURE:
            self._accepted.update(range(self.place - self.run, self.place))
