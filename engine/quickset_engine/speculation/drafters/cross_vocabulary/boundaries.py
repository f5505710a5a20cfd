"""Predicts where the target's token will end, from where its recent tokens ended."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

MEMORY, SHORT_MEMORY = 384, 32  # tokens


class BoundaryPrior:
    """A draft model that has written "." leaves open whether the target's token is ".\\n\\n"."""

    def __init__(self, tokens: Sequence[int], stages: Callable[[int], list[bytes]]) -> None:
        """`stages` gives the text after each of the draft tokens that spell one of the target's."""
        self._counts: defaultdict[bytes, dict[int, int]] = defaultdict(dict)
        for token, count in Counter(tokens[-MEMORY:]).items():
            for text in stages(token):
                self._counts[text][token] = count
        # The share of draft tokens that end one of the target's. It is low in a language that the
        # draft model spells letter by letter.
        lengths = [len(stages(token)) or 1 for token in tokens[-SHORT_MEMORY:]]
        self._ends = len(lengths) / sum(lengths)

    def shares(self, text: bytes, token: int) -> dict[int, float]:
        """Weigh the target's tokens that `text` may begin. `token` is its cut of `text` alone."""
        counts: dict[int, float] = dict(self._counts.get(text, ()))
        total = sum(counts.values()) + 1
        counts[token] = counts.get(token, 0) + self._ends
        return {token: count / total for token, count in counts.items()}
