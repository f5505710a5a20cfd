"""Decides which files a finished turn adds to the disk cache."""

import time
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from . import spans
from .blocks import Snapshot, Step, pieces
from .interface import Tensors
from .prefix import Prefix
from .spans import OPENING, SLOTS, SNAPSHOT, Span
from .tiers import Tiers, Unwritten

LONG_TURN = 512  # new tokens, beside whose slots a few more snapshots on disk are little


class Turn(NamedTuple):
    prefix: Prefix  # as much of the sequence as may be kept on disk
    edges: Sequence[int]  # where later prompts may part from it, the most likely first
    prompt_end: int
    resumed_at: int


def save(
    tiers: Tiers,
    turn: Turn,
    path: Sequence[Step],
    snapshots: Sequence[Snapshot],
    boundaries: Collection[int],
) -> None:
    """Queue the files that the disk lacks of a turn, and mark the others as used."""
    assert tiers.disk
    prefix, now = turn.prefix, time.time_ns()
    stored = spans.find(prefix, 0, tiers.describe, boundaries)
    new: list[Span] = []
    if not stored or stored[-1].end < len(prefix):
        for secret in (s.secret + kind for s in stored if s.is_tip for kind in (SLOTS, SNAPSHOT)):
            tiers.unwritten.pop(secret, None)
            tiers.disk.remove(secret)
        stored = [span for span in stored if not span.is_tip]
        edges = [*turn.edges, *(snapshot.length for snapshot in snapshots)]
        new = spans.cut(prefix, stored[-1].end if stored else 0, edges, turn.prompt_end)

    ends = {span.end for span in (*stored, *new)}
    at_ends = {snapshot.length: snapshot for snapshot in snapshots if snapshot.length in ends}
    chosen = {prefix.opening, *_worth_writing(snapshots, at_ends, turn)}
    for index, span in enumerate([*stored, *new]):
        used_at = now - 1000 * index  # an opening outlasts what follows it
        if index < len(stored):
            tiers.disk.touch(span.secret + SLOTS, used_at)
        else:
            tiers.unwritten[span.secret + SLOTS] = _slots_file(span, path, used_at)
        snapshot = at_ends.get(span.end)
        if snapshot and span.end in chosen and not tiers.describe(span.secret + SNAPSHOT):
            tiers.unwritten[span.secret + SNAPSHOT] = _snapshot_file(snapshot, used_at)
        elif span.end in (prefix.opening, turn.resumed_at):
            tiers.disk.touch(span.secret + SNAPSHOT, used_at)
        if span.end == prefix.opening:
            note = prefix.opening_scope + OPENING
            if index >= len(stored) or not tiers.describe(note):
                tiers.unwritten[note] = Unwritten({"scope": prefix.scope.hex()}, (), dict, now)
            tiers.disk.touch(note, now)


def _slots_file(span: Span, path: Sequence[Step], used_at: int) -> Unwritten:
    steps = [
        Step(block, min(end, span.end))
        for block, end in path
        if block.start < span.end and end > span.start
    ]
    notes = {"start": span.start, "is_tip": span.is_tip}
    blocks = [step.block for step in steps]
    return Unwritten(notes, blocks, partial(_joined, steps, span.start), used_at)


def _joined(path: Sequence[Step], start: int) -> Tensors:
    return {name: mx.concatenate(parts, axis=2) for name, parts in pieces(path, start).items()}


def _snapshot_file(snapshot: Snapshot, used_at: int) -> Unwritten:
    notes = {"ends_reply": snapshot.ends_reply}
    return Unwritten(notes, [snapshot], lambda: snapshot.tensors, used_at)


def _worth_writing(snapshots: Sequence[Snapshot], ends: Collection[int], turn: Turn) -> list[int]:
    """Choose among the snapshots at `ends`. Others have no span's secret to be sealed with.

    A snapshot can outweigh a short turn's slots, so such a turn writes one. That is of the kind
    that it resumed from: the end of the reply if the template repeats replies as they were written,
    and else the last boundary before it.
    """
    resumed_at = turn.resumed_at
    new = [length for length in ends if length > resumed_at]
    is_first_turn = resumed_at <= turn.prefix.opening
    if not new or is_first_turn or new[-1] - resumed_at >= LONG_TURN:
        return new
    repeats = any(s.ends_reply for s in snapshots if s.length == resumed_at)
    return new[-1:] if repeats else new[-2:][:1]
