"""Keeps what a client sends from becoming a control token.

A template turns text and tags into one string. So each character of a client's that could begin a
control token is marked beforehand. Afterwards, the marks that do stand in one break it up.
"""

import re
import secrets
from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from itertools import accumulate
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

# Digits come through whatever a template does to a string: JSON, repr, trimming or capitals.
MARK = f"9{secrets.randbelow(10**19):019}"


class ControlTokens:
    """The special tokens, and the other added tokens that are tags in `used`."""

    def __init__(self, tokenizer: Any, used: str) -> None:
        self._tokenizer = tokenizer
        self._texts = {
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special or (re.search(r"[^\w\s]", token.content) and token.content in used)
            if len(token.content) > 1
        }
        self._marked = {ord(text[0]): text[0] + MARK for text in self._texts}
        self._lengths: dict[str, set[int]] = defaultdict(set)
        for text in self._texts:
            self._lengths[text[:2]].add(len(text))

    def marked(self, value: Any, but: Collection[str] = ()) -> Any:
        """Any JSON value, with marks in all its strings, but for those in these tokens."""
        if isinstance(value, dict):
            return {self.marked(key): self.marked(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.marked(inner) for inner in value]
        if not isinstance(value, str):
            return value
        value = value.translate(self._marked)
        for text in but:
            value = value.replace(text.translate(self._marked), text)
        return value

    def settled(self, prompt: str) -> str:
        """With only the marks that are needed, which in an ordinary prompt are none."""
        parts = prompt.split(MARK)
        text, cuts = "".join(parts), [0]
        for end in accumulate(map(len, parts[:-1])):
            lengths = self._lengths.get(text[end - 1 : end + 1], ())
            if any(text[end - 1 : end - 1 + length] in self._texts for length in lengths):
                cuts.append(end)
        return MARK.join(text[a:b] for a, b in zip(cuts, [*cuts[1:], None], strict=True))

    def encode(self, prompt: str) -> list[int]:
        """Of a settled prompt that has marks."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):  # it is written in Python
            parts = prompt.split(MARK)
            return [t for p in parts for t in self._tokenizer.encode(p, add_special_tokens=False)]
        twin, ids = self._twin
        return [
            ids.get(token, token) for token in twin.encode(prompt, add_special_tokens=False).ids
        ]

    @cached_property
    def _twin(self) -> tuple[Tokenizer, dict[int | None, int]]:
        """A tokenizer that removes the marks once it has looked for added tokens, and their ids."""
        original = self._tokenizer.backend_tokenizer
        twin, added = Tokenizer(original.model), original.get_added_tokens_decoder()
        steps = [normalizers.Replace(MARK, ""), original.normalizer]
        twin.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        twin.pre_tokenizer = original.pre_tokenizer
        twin.add_tokens(
            [
                AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for _, t in sorted(added.items())
            ]
        )
        return twin, {twin.token_to_id(token.content): i for i, token in added.items()}
