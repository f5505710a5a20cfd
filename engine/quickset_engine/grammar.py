"""Grammars, through llguidance: which tokens may follow each path of a tree."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from .errors import RequestError, one_line
from .tree import Path

Mask = NDArray[np.bool_]  # [vocab], true where a token is allowed

LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error quotes the reply


class Vocabulary:
    """The bytes of each token. It does no MLX work, so any thread may use it."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self._tokenizer = tokenizer
        self._size = max(size, len(tokenizer))

    @cached_property
    def _tokens(self) -> LLTokenizer:
        try:
            source = self._tokenizer.backend_tokenizer.to_str()
            return LLTokenizer(source, self._size, sorted(self._tokenizer.eos_token_ids))
        except (AttributeError, ValueError) as error:
            raise RequestError(
                f"this model's tokenizer allows no grammars or logprobs: {one_line(error)}", "model"
            ) from error

    def bytes_of(self, token: int) -> bytes:
        return self._tokens.decode_bytes([token])

    def load(self) -> None:
        """Build the tables now. It takes a moment, which the first use would spend otherwise."""
        self.bytes_of(0)

    def grammar(self, lark: str) -> "Grammar":
        """Compile llguidance's dialect of Lark. Raises `RequestError` if it cannot be enforced."""
        matcher = LLMatcher(self._tokens, lark, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()  # some faults only show at the first token
        if matcher.is_error():
            raise RequestError(_cause(matcher), code="invalid_schema")
        return Grammar(matcher, self._tokens)


class Grammar:
    """A compiled grammar, which any number of requests may share."""

    def __init__(self, matcher: LLMatcher, tokens: LLTokenizer) -> None:
        self._matcher = matcher
        self._end = np.isin(np.arange(tokens.vocab_size), tokens.eos_tokens)

    def new_guide(self) -> "Guide":
        return Guide(self._matcher.deep_copy(), self._end)


class Guide:
    """One reply's place in a grammar. Paths begin after the tokens that it has advanced by.

    A single matcher walks the tree and steps back, since a copy would leave behind all that the
    lexer has worked out on the way.
    """

    def __init__(self, matcher: LLMatcher, end: Mask) -> None:
        self._matcher = matcher
        self._end = end
        self._at: Path = ()
        self._masks: dict[Path, Mask] = {}

    @property
    def error(self) -> RequestError | None:
        """Set once the grammar has outgrown llguidance's limits."""
        if not self._matcher.is_error():
            return None
        return RequestError(f"the grammar failed: {_cause(self._matcher)}", code="invalid_schema")

    def allowed(self, path: Path) -> Mask:
        if path not in self._masks:
            self._masks[path] = self._compute(path)
        return self._masks[path]

    def advance(self, tokens: Sequence[int]) -> None:
        self._move(tuple(token for token in tokens if not self._end[token]))
        self._at = ()
        self._masks.clear()

    def _compute(self, path: Path) -> Mask:
        # No reply gets past a forbidden token or its end, so any mask will do there.
        if path and (self._end[path[-1]] or not self.allowed(path[:-1])[path[-1]]):
            return self._end
        self._move(path)
        return np.frombuffer(self._matcher.compute_logit_bias(), np.uint8).astype(np.bool_)

    def _move(self, path: Path) -> None:
        shared = len(self._at)
        while self._at[:shared] != path[:shared]:
            shared -= 1
        if shared < len(self._at):
            self._matcher.rollback(len(self._at) - shared)
        if shared < len(path):
            self._matcher.consume_tokens(list(path[shared:]))
        self._at = path


def _cause(matcher: LLMatcher) -> str:
    cause = matcher.get_error().partition("\n")[0].rpartition("failed to compile JSON schema: ")[2]
    return "no text matches it" if cause == "NoExtensionBias" else cause[:300]
