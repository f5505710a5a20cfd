"""A vocabulary as bytes, which is all that two tokenizers have in common."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from ....sampling.grammar import Vocabulary

STEP_BACK = 32  # how many of a text's last bytes may end up in one token with what comes next


class Spelling:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, size = vocabulary, vocabulary.size
        self.pieces = [  # a control token spells nothing
            b"" if vocabulary.is_control(token) else vocabulary.bytes_of(token)
            for token in range(size)
        ]
        order = sorted(range(size), key=self.pieces.__getitem__)
        self._sorted = [self.pieces[token] for token in order]
        self._order = np.array(order, np.int32)

    def text(self, tokens: Iterable[int]) -> bytes:
        return b"".join([self.pieces[token] for token in tokens])

    def cut(self, text: bytes) -> list[int]:
        """Cut text into tokens as the tokenizer would if a word came next.

        Some cut white space differently at the very end, and a reply seldom ends there.
        """
        if text[-1:].isspace():
            *tokens, last = self.vocabulary.tokens_of(text + b"x")
            if self.vocabulary.bytes_of(last) == b"x":
                return tokens
        return self.vocabulary.tokens_of(text)

    def beginning(self, text: bytes) -> NDArray[np.int32]:
        """Return the tokens that begin with this text, its own among them."""
        first = bisect_left(self._sorted, text)
        return self._order[first : bisect_left(self._sorted, text + b"\xff\xff", first)]

    def goes_on(self, text: bytes) -> bool:
        """Say whether a longer token begins with this text."""
        after = bisect_left(self._sorted, text + b"\x00")
        return after < len(self._sorted) and self._sorted[after].startswith(text)

    def settled(self, tokens: Sequence[int]) -> int:
        """Count the tokens of a text that stay as they are, whatever follows."""
        count, text = len(tokens), b""
        for start in reversed(range(count)):
            if len(text) >= STEP_BACK or not self.pieces[tokens[start]]:
                break
            text = self.pieces[tokens[start]] + text
            count = start if self.goes_on(text) else count
        return count

    def joins(self, piece: bytes, following: bytes) -> bool:
        """Say whether the tokenizer would make a longer token of `piece`, were this to follow."""
        if not (piece and following and self.goes_on(piece)):
            return False
        return len(self.text(self.vocabulary.tokens_of(piece + following)[:1])) > len(piece)
