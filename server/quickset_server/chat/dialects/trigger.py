"""Watches free text for the start of a call, where the grammar takes over."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

WINDOW = 300  # bytes, which hold any cue with the longest name of a tool


class Cue(NamedTuple):
    """After the pattern the reply is in `mode`. `\\A` matches where the last mode began."""

    pattern: str
    mode: str
    lead: str | None = None  # that the grammar is to begin with; it may name the pattern's groups


@dataclass(frozen=True)
class Watch:
    """An engine `Trigger`."""

    cues: Mapping[str, Sequence[tuple[re.Pattern[bytes], Cue]]]
    mode: str
    tail: bytes = b""

    @classmethod
    def of(cls, modes: Mapping[str, Sequence[Cue]], mode: str) -> "Watch":
        compiled = {m: [(re.compile(c.pattern.encode()), c) for c in modes[m]] for m in modes}
        return cls(compiled, mode)

    def step(self, piece: bytes) -> tuple["Watch", bytes | None]:
        text = self.tail + piece
        hits = [
            (hit, cue) for pattern, cue in self.cues[self.mode] if (hit := pattern.search(text))
        ]
        if not hits:
            tail = b"\0" + text[-WINDOW:] if len(text) > WINDOW else text
            return Watch(self.cues, self.mode, tail), None
        hit, cue = min(hits, key=lambda pair: pair[0].start())
        rest = text[hit.end() :]
        if cue.lead is None:
            return Watch(self.cues, cue.mode).step(rest)
        return replace(self, mode=cue.mode, tail=b"\0" + rest), hit.expand(cue.lead.encode()) + rest
