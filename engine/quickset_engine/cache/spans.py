"""Where a sequence is cut into files, and how those are found again from its tokens alone.

A file holds the slots of a span of tokens, and its secret is a hash of the scope and of all tokens
up to the span's end. No file refers to another, and none holds tokens. But whoever can read the
disk can confirm a guess at the text up to the end of any span, so short spans would give a text
away piece by piece. Therefore a span has at least `MIN_SPAN` tokens, with two exceptions: the end
of an opening, and a *tip*. That ends a prompt or a reply, and nothing ever begins where it ends: a
sequence that goes on writes those tokens again, as part of a longer span.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from .blocks import BLOCK_TOKENS
from .disk import Stored
from .prefix import Prefix

MIN_SPAN = 32
MAX_SPAN = BLOCK_TOKENS + 2 * MIN_SPAN  # if two multiples in a row give way to other cuts
SLOTS, SNAPSHOT, OPENING = b"slots", b"snapshot", b"opening"  # added to a secret, by kind of file

Read = Callable[[bytes], Stored | None]


class Span(NamedTuple):
    start: int
    end: int
    secret: bytes
    is_tip: bool = False
    nbytes: int = 0  # of its file


def cut(prefix: Prefix, start: int, edges: Iterable[int], prompt_end: int) -> list[Span]:
    """Cut the tokens from `start` on. Others may part from them at `edges`, the best first."""
    end = len(prefix)
    cuts = {start, prefix.opening} if start < prefix.opening <= end else {start}

    def add(places: Iterable[int], beside: Collection[int] = ()) -> None:
        for at in places:
            if start < at <= end and all(abs(at - c) >= MIN_SPAN for c in (*cuts, *beside)):
                cuts.add(at)

    def cut_before(at: int) -> int:
        return max((c for c in cuts if c < at), default=start)

    add([*edges, prompt_end, end])
    add(range(0, end, BLOCK_TOKENS), beside=[end])
    ends = {*cuts, end} - {start}
    # The few tokens that open a reply get a tip. A short message stays with what follows it.
    if prompt_end < end and cut_before(prompt_end) not in (start, prefix.opening):
        ends.add(prompt_end)
    return [
        Span(cut_before(at), at, secret, is_tip=at not in cuts)
        for at, secret in zip(sorted(ends), prefix.secrets(sorted(ends)), strict=True)
    ]


def find(prefix: Prefix, start: int, read: Read, boundaries: Collection[int]) -> list[Span]:
    """Return stored spans that cover the tokens from `start` on, as far as there are any.

    The note of an opening names a scope that has stored it, so that no other stores it again.
    """
    spans = _follow(prefix, start, read, boundaries)
    reached = spans[-1].end if spans else start
    if reached < prefix.opening <= len(prefix) and (note := read(prefix.opening_scope + OPENING)):
        theirs = replace(prefix.until(prefix.opening), scope=bytes.fromhex(note.notes["scope"]))
        rest = _follow(theirs, reached, read, boundaries)
        if rest and rest[-1].end == prefix.opening:
            return [*spans, *rest, *_follow(prefix, prefix.opening, read, boundaries)]
    return spans


def needed(spans: Sequence[Span], start: int) -> list[Span]:
    """Leave out the spans that end by `start`, and those that a later one covers."""
    kept: list[Span] = []
    for span in reversed(spans):
        if span.end > start and not (kept and kept[-1].start <= max(start, span.start)):
            kept.append(span)
    return kept[::-1]


def _follow(prefix: Prefix, start: int, read: Read, boundaries: Collection[int]) -> list[Span]:
    """Find one scope's spans in turn, by trying each place at which the next could end."""
    spans: list[Span] = []
    reached, digest = start, prefix.digest(start)
    while True:
        for end in _possible_ends(prefix, reached, boundaries):
            (longer := digest.copy()).update(prefix.tokens[reached:end].tobytes())
            stored = read(longer.digest() + SLOTS)
            if stored and stored.notes["start"] <= reached:
                first, is_tip = stored.notes["start"], stored.notes["is_tip"]
                spans.append(Span(first, end, longer.digest(), is_tip, stored.nbytes))
                reached, digest = end, longer
                break
        else:
            return spans


def _possible_ends(prefix: Prefix, start: int, boundaries: Collection[int]) -> Iterator[int]:
    """Yield them with the likely ones first: round a message's edge, and at a block's multiple."""
    ends = range(start + 1, min(len(prefix), start + MAX_SPAN) + 1)
    tokens = prefix.tokens[start : ends.stop].tolist()
    edges = [at for at, token in enumerate(tokens, start) if token in boundaries]
    likely = {at + offset for at in edges for offset in (-1, 0, 1)}
    likely |= {prefix.opening, *range(ends.stop - ends.stop % BLOCK_TOKENS, start, -BLOCK_TOKENS)}
    yield from sorted(end for end in likely if end in ends)
    yield from (end for end in ends if end not in likely)
