"""Turns what a client sends into the tokens that an encoder was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

CHARACTERS_PER_TOKEN = 16  # far more than most text has

# Qwen3's rerankers are chat models that answer this question.
JUDGE = "Judge whether the Document meets the requirements based on the Query and the Instruct"
QUESTION = (
    f'<|im_start|>system\n{JUDGE} provided. Note that the answer can only be "yes" or "no".'
    "<|im_end|>\n<|im_start|>user\n"
)
CASE = "<Instruct>: {instruction}\n<Query>: {query}\n"
DOCUMENT = "<Document>:"
ANSWER = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


@dataclass(frozen=True)
class Text:
    """One input, whole: a text, or a query with a document."""

    tokens: NDArray[np.int32]
    second: int | None = None  # where BERT's second segment starts
    unpooled: int = 0  # so many first tokens are a prompt that the pooling leaves out
    is_cut: bool = False  # whether a pair has lost the end of either text

    def __len__(self) -> int:
        return len(self.tokens)


class Frame(NamedTuple):
    """The control tokens around one text or two."""

    opening: list[int]
    between: list[int]
    closing: list[int]
    has_segments: bool = False

    @classmethod
    def of(cls, tokenizer: Tokenizer, is_pair: bool) -> "Frame":
        probe = tokenizer.encode("a", "a" if is_pair else None)
        parts: list[list[int]] = [[], [], []]
        place = 0
        for token, source in zip(probe.ids, probe.sequence_ids, strict=True):
            if source is None:
                parts[place].append(token)
            else:
                place = 1 if is_pair and source == 0 else 2
        return cls(parts[0], parts[1], parts[2], any(probe.type_ids))

    @classmethod
    def of_question(cls, tokenizer: Tokenizer) -> "Frame":
        opening, closing = tokenizer.encode_batch([QUESTION, ANSWER], add_special_tokens=False)
        return cls(opening.ids, [], closing.ids)

    @property
    def size(self) -> int:
        return len(self.opening) + len(self.between) + len(self.closing)

    def inside(self, tokens: list[int]) -> list[int] | None:
        """Return what the frame holds, if these tokens have it."""
        start, end = len(self.opening), len(tokens) - len(self.closing)
        is_framed = self.size and tokens[:start] == self.opening and tokens[end:] == self.closing
        return tokens[start:end] if is_framed else None

    def around(self, first: list[int], second: Sequence[int] = (), unpooled: int = 0) -> Text:
        head = [*self.opening, *first, *self.between]
        tokens = np.array([*head, *second, *self.closing], np.int32)
        return Text(tokens, len(head) if self.has_segments else None, unpooled)


def tokenize(tokenizer: Tokenizer, texts: Sequence[str], most: int) -> list[list[int]]:
    """Return each text's tokens. Of one that has far more than `most`, only the start is read."""
    reach = CHARACTERS_PER_TOKEN * (most + 64)
    starts = [text[:reach] for text in texts]
    found = [each.ids for each in tokenizer.encode_batch_fast(starts, add_special_tokens=False)]
    for index, text in enumerate(texts):
        # The cut may have changed the last few tokens.
        if len(text) > reach and len(found[index]) < most + 64:
            found[index] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return found


def share(room: int, query: int, document: int) -> tuple[int, int]:
    """Return the lengths that a pair keeps, when the longer one always gives way."""
    shorter = min(query, document, room // 2)
    return (room - shorter, shorter) if query > document else (shorter, room - shorter)
