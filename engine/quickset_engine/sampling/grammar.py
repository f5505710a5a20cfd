"""Says which tokens a grammar allows after each path of a tree, through llguidance."""

import copy
import json
import math
import re
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from ..errors import RequestError, one_line
from ..tree import Path

Mask = NDArray[np.bool_]  # [vocab], true where a token is allowed

LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error quotes the reply
# llguidance's own limits come too late for these two: compiling takes time in step with a literal's
# length, and time and memory by the square of the optional parts in one pattern.
MAX_CHARACTERS = 500_000
MAX_OPTIONAL = 5000
DESCRIPTION = re.compile(r'"(?:description|title)": ?"(?:[^"\\]++|\\.)*+"')
OPTIONAL = re.compile(r"(?<!\()\?|\*|\{0?,|\|\)|\(\|")
SCOUTING_S = 0.1  # of processor time in one round, after which no more guesses are looked at


class Vocabulary:
    """The bytes of each token. It does no MLX work, so any thread may use it."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self._tokenizer = tokenizer
        self.size = max(size, len(tokenizer))

    @cached_property
    def _tokens(self) -> LLTokenizer:
        try:
            source = _source(self._tokenizer.backend_tokenizer)
            return LLTokenizer(source, self.size, sorted(self._tokenizer.eos_token_ids))
        except (AttributeError, ValueError) as error:
            raise RequestError(
                f"this model's tokenizer allows no grammars or logprobs: {one_line(error)}", "model"
            ) from error

    def bytes_of(self, token: int) -> bytes:
        return self._tokens.decode_bytes([token])

    def tokens_of(self, text: bytes) -> list[int]:
        """Tokenise text that may begin or end anywhere, adding no opening token or space."""
        return self._tokens.tokenize_bytes(text)

    def is_control(self, token: int) -> bool:
        return self._tokens.is_special_token(token)

    def load(self) -> None:
        """Build the tables now. It takes a moment, which the first use would spend otherwise."""
        self.bytes_of(0)

    def grammar(self, lark: str) -> "Grammar":
        """Compile llguidance's dialect of Lark. Raises `RequestError` if it cannot be enforced."""
        _check_size(lark)
        return Grammar(lark, self._tokens)

    def check(self, lark: str) -> None:
        """Raise what `grammar` would, in half the time."""
        _check_size(lark)
        _checked(_compile(lark, self._tokens))


class Trigger(Protocol):
    """Says where in a free reply a grammar takes over. It is a value, and never changes."""

    def step(self, piece: bytes) -> tuple["Trigger", bytes | None]:
        """Return the trigger after one more token, and the grammar's first text if it fires."""


class Grammar:
    """A compiled grammar, which any number of requests may share.

    Every matcher is compiled anew. Even a `deep_copy` shares its lexer with the original, and one
    that outgrows llguidance's limits would ruin the other.
    """

    def __init__(self, lark: str, tokens: LLTokenizer) -> None:
        self._lark = lark
        self._tokens = tokens
        self._end = np.isin(np.arange(tokens.vocab_size), tokens.eos_tokens)
        self._lead = b""
        self.trigger: Trigger | None = None
        # The first reply's, made on the caller's thread.
        self._unused = [_checked(_compile(lark, tokens)), _compile(lark, tokens)]

    def after(self, text: bytes) -> "Grammar":
        """Return the grammar for a reply that goes on from `text`, or raise `RequestError`."""
        if text and not self.guide_after(text):
            raise RequestError("the text does not fit the grammar", code="invalid_schema")
        grammar = copy.copy(self)
        grammar._lead = text
        return grammar

    def triggered_by(self, trigger: Trigger) -> "Grammar":
        """Return the grammar for a reply that is free, at no cost, until the trigger fires."""
        grammar = copy.copy(self)
        grammar.trigger = trigger
        return grammar

    def new_guide(self) -> "Guide":
        guide = Guide(self._new_matcher, self._end)
        guide.advance(self._tokens.tokenize_bytes(self._lead) if self._lead else ())
        return guide

    def guide_after(self, text: bytes) -> "Guide | None":
        guide = self.new_guide()
        guide.advance(self._tokens.tokenize_bytes(text))
        return None if guide.error else guide

    def bytes_of(self, token: int) -> bytes:
        return self._tokens.decode_bytes([token])

    def _new_matcher(self) -> LLMatcher:
        return self._unused.pop() if self._unused else _compile(self._lark, self._tokens)


class Latch:
    """One reply's wait for a grammar's trigger."""

    def __init__(self, grammar: Grammar, trigger: Trigger) -> None:
        self._grammar = grammar
        self._trigger = trigger

    def num_free(self, tokens: Sequence[int]) -> int:
        """Count the tokens that were rightly chosen without a mask: all up to the trigger."""
        trigger = self._trigger
        for count, token in enumerate(tokens, 1):
            trigger, lead = trigger.step(self._grammar.bytes_of(token))
            if lead is not None:
                return count
        return len(tokens)

    def advance(self, tokens: Sequence[int]) -> "Guide | None":
        """Return a guide once the trigger fires. A lead that the grammar refuses is mere text."""
        lead = None
        for token in tokens:
            self._trigger, lead = self._trigger.step(self._grammar.bytes_of(token))
        return None if lead is None else self._grammar.guide_after(lead)


class Guide:
    """One reply's place in a grammar. Paths begin after the tokens that it has advanced by.

    Whether a matcher outgrows llguidance's limits depends on all that it has ever looked at, and it
    never recovers. So the reply's matcher gets exactly the calls of plain decoding, and guesses go
    to a second one, the scout, which walks the tree and steps back. If a guess wears it out, the
    reply goes on without guesses.
    """

    def __init__(self, new_matcher: Callable[[], LLMatcher], end: Mask) -> None:
        self._matcher = new_matcher()
        self._scout = new_matcher()
        self._end = end
        self._masks: dict[Path, Mask] = {}
        self._at: Path = ()  # where the scout is
        self._scouting_s = 0.0  # in this round

    @property
    def error(self) -> RequestError | None:
        """The error of a grammar that has outgrown llguidance's limits, if it has."""
        if not self._matcher.is_error():
            return None
        return RequestError(f"the grammar failed: {_cause(self._matcher)}", code="invalid_schema")

    def can_verify(self, path: Path) -> bool:
        """Say whether `allowed` has an answer for this path. If not, it must not get a row."""
        if path not in self._masks:
            if not path:
                self._masks[path] = _mask(self._matcher)
            elif not self.can_verify(path[:-1]):
                return False
            elif self._end[path[-1]] or not self._masks[path[:-1]][path[-1]]:
                self._masks[path] = self._end  # no reply gets this far, so any mask will do
            elif not self._scout.is_error() and self._scouting_s < SCOUTING_S:
                self._explore(path)
        return path in self._masks

    def allowed(self, path: Path) -> Mask:
        self.can_verify(path)
        return self._masks[path]

    def advance(self, tokens: Sequence[int]) -> None:
        for index, token in enumerate(tokens):
            if index:
                self._matcher.compute_bitmask()  # as plain decoding would have
            if not self._end[token]:
                self._matcher.consume_token(token)
        self._move(tuple(token for token in tokens if not self._end[token]))
        self._at, self._scouting_s = (), 0.0
        self._masks.clear()

    def _explore(self, path: Path) -> None:
        start = time.thread_time()
        self._move(path)
        mask = _mask(self._scout)
        self._scouting_s += time.thread_time() - start
        if not self._scout.is_error():
            self._masks[path] = mask

    def _move(self, path: Path) -> None:
        shared = len(self._at)
        while self._at[:shared] != path[:shared]:
            shared -= 1
        if shared < len(self._at):
            self._scout.rollback(len(self._at) - shared)
        if shared < len(path):
            self._scout.consume_tokens(list(path[shared:]))
        self._at = path


def _check_size(lark: str) -> None:
    if len(rules := DESCRIPTION.sub("", lark)) > MAX_CHARACTERS:
        problem = f"it has more than {MAX_CHARACTERS} characters besides descriptions"
    elif math.hypot(*(len(OPTIONAL.findall(rule)) for rule in rules.split("\n"))) > MAX_OPTIONAL:
        problem = f"its patterns have more than {MAX_OPTIONAL} optional parts"
    else:
        return
    raise RequestError(problem, code="invalid_schema")


def _source(tokenizer: Any) -> str:
    """llguidance keeps any added token in angle brackets out of text, even Gemma's `<td>`."""
    words = {
        token.content
        for token in tokenizer.get_added_tokens_decoder().values()
        if not token.special and re.fullmatch(r"</?[a-z0-9]+>", token.content)
        if tokenizer.model.token_to_id(token.content) is not None
    }
    if not words:
        return str(tokenizer.to_str())
    source = json.loads(tokenizer.to_str())
    source["added_tokens"] = [t for t in source["added_tokens"] if t["content"] not in words]
    return json.dumps(source)


def _compile(lark: str, tokens: LLTokenizer) -> LLMatcher:
    matcher = LLMatcher(tokens, lark, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()  # some faults only show at the first token
    return matcher


def _checked(matcher: LLMatcher) -> LLMatcher:
    if matcher.is_error():
        raise RequestError(_cause(matcher), code="invalid_schema")
    return matcher


def _mask(matcher: LLMatcher) -> Mask:
    return np.frombuffer(matcher.compute_logit_bias(), np.uint8).astype(np.bool_)


def _cause(matcher: LLMatcher) -> str:
    error = matcher.get_error()
    cause = error.partition("\n")[0].rpartition("failed to compile JSON schema: ")[2]
    if detail := re.search(r"(?m)^error: (.*)", error):  # below a regex that it quotes
        cause = detail[1]
    return "no text matches it" if cause == "NoExtensionBias" else cause[:300]
