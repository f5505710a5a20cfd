"""What a round guessed and what came of it, for a request that asks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Row(NamedTuple):
    token: int
    parent: int
    score: float  # the chance, as estimated beforehand, that the accepted path gets this far
    sources: tuple[str, ...]  # the drafters that guessed it


@dataclass(frozen=True)
class Trace:
    """The target chose the update's i-th token at row `path[i]`. Prefill leaves both empty."""

    rows: Sequence[Row] = ()
    path: Sequence[int] = ()
