"""Turns a draft model's probabilities over its own tokens into guesses in the target's.

The draft model's rows form a tree of byte strings. Probability flows down that tree from where the
target's text ends, until enough bytes are known to say which token the target would cut from them.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....sampling.grammar import Mask
from ....sampling.sampler import Sampler
from ....tree import Path
from ...builder import Guess
from .boundaries import BoundaryPrior
from .spelling import Spelling

LEAST = 0.01  # a less probable way to go on is not followed
MOSTLY = 0.7


class Row(NamedTuple):
    """The draft model's belief about the token after one path."""

    logits: NDArray[np.float32]
    best: list[tuple[int, float]]  # tokens and their probabilities, in falling order

    def p(self, token: int) -> float:
        first, p = self.best[0]
        return p * math.exp(self.logits.item(token) - self.logits.item(first))

    def likeliest(self, tokens: NDArray[np.int32], rival: int) -> list[int]:
        """Pick the tokens that matter beside each other and the rival, however improbable."""
        logits = self.logits[tokens]
        least = logits.max(initial=self.logits[rival]) + math.log(LEAST)
        chosen = np.flatnonzero(logits > least)
        return list(tokens[chosen[np.argsort(-logits[chosen])[: len(self.best)]]].tolist())


class Lead(NamedTuple):
    """One way for the draft model to have written a text, and perhaps some bytes more."""

    p: float
    path: Path
    ahead: bytes


class Alignment:
    """Aligns the two vocabularies for one round. The target's paths begin after its anchor."""

    def __init__(
        self,
        ours: Spelling,
        theirs: Spelling,
        tail: bytes,
        anchor: int,
        position: int,
        sampler: Sampler,
        boundaries: BoundaryPrior,
    ) -> None:
        """`tail` is the text between the draft model's root and the end of the anchor."""
        self.rows: dict[Path, Row] = {}
        self._ours, self._theirs = ours, theirs
        self._tail, self._anchor, self._position = tail, anchor, position
        self._sampler, self._boundaries = sampler, boundaries

    def needs(self, path: Path) -> list[Path]:
        """List the draft model's paths whose rows tell what follows this path of the target's."""
        plain, *merged = self._leads(path)
        return [plain.path, *(lead.path for lead in merged if lead.p > 1 - MOSTLY)]

    def guesses(self, path: Path, allowed: Mask | None = None) -> Iterator[Guess]:
        last = self._last(path)
        shares: defaultdict[int, float] = defaultdict(float)
        known: defaultdict[int, float] = defaultdict(float)  # with something after them
        rest = 1.0
        for lead in self._leads(path):
            for token, p, is_known in self._flow(lead, last):
                rest -= p
                if token is not None and (allowed is None or allowed[token]):
                    shares[token] += p
                    known[token] += p * is_known
        for token, q in self._drawn(shares, max(rest, 1e-4), path):
            is_free = known[token] > MOSTLY * shares[token]  # no step is needed to look below it
            yield Guess(token, q, partial(self.guesses, (*path, token)) if is_free else None)

    def _leads(self, path: Path) -> list[Lead]:
        """List the draft model's own cut of the text, then cuts whose last token overruns it.

        Their probabilities add up to 1, since the text is given.
        """
        ours, last = self._ours, self._last(path)
        plain = tuple(ours.cut(self._tail + self._theirs.text(path)))
        p, merged = 1.0, []
        for start in range(ours.settled(plain), len(plain)):
            if not (row := self.rows.get(plain[:start])):
                break
            text, usual = ours.text(plain[start:]), plain[start]
            for token in row.likeliest(ours.beginning(text), usual):
                ahead = ours.pieces[token][len(text) :]
                if token != usual and not self._theirs.joins(last, ahead):
                    merged.append(Lead(p * row.p(token), (*plain[:start], token), ahead))
            p *= row.p(usual)
        leads = [Lead(p, plain, b""), *merged]
        total = sum(lead.p for lead in leads) or 1.0
        return [lead._replace(p=lead.p / total) for lead in leads]

    def _flow(self, lead: Lead, last: bytes) -> Iterator[tuple[int | None, float, bool]]:
        """Yield the target's next tokens, their shares, and whether more is known beyond them.

        None stands for bytes that cannot come next, since they would have been part of `last`.
        """
        rest, path, ahead = lead
        row, is_open = self.rows.get(path), self._theirs.goes_on(ahead)
        for token, share in row.best if row and is_open else ():
            if (p := lead.p * share) < LEAST:
                break
            if piece := self._ours.pieces[token]:
                rest -= p
                if not ahead and self._theirs.joins(last, piece):
                    yield None, p, False
                else:
                    yield from self._flow(Lead(p, (*path, token), ahead + piece), last)
        if tokens := self._theirs.vocabulary.tokens_of(ahead):
            if is_open and not row:
                shares = self._boundaries.shares(ahead, tokens[0])
                yield from ((token, rest * share, False) for token, share in shares.items())
            else:
                yield tokens[0], rest, bool(row or tokens[1:])

    def _last(self, path: Path) -> bytes:
        return self._theirs.pieces[path[-1] if path else self._anchor]

    def _drawn(
        self, shares: Mapping[int, float], rest: float, path: Path
    ) -> list[tuple[int, float]]:
        """Normalise the shares, with the target's penalties and noise. `rest` is the others'."""
        scores = [math.log(max(p, 1e-9)) + self._sampler.shift(t, path) for t, p in shares.items()]
        if not self._sampler.is_greedy:
            noise = self._sampler.noise(self._position + len(path), list(shares))
            scores = [score + extra for score, extra in zip(scores, noise, strict=True)]
        peak = max([*scores, math.log(rest)])
        weights = [math.exp(score - peak) for score in scores]
        total = sum(weights) + math.exp(math.log(rest) - peak)
        return [(token, weight / total) for token, weight in zip(shares, weights, strict=True)]
