"""What the engine asks of a drafter."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import mlx.core as mx

from ...backends import Backend
from ...cache import Resumable
from ...seq import Seq
from ..builder import Node
from ..verdict import Verdict


class Ask(NamedTuple):
    """What follows each of these nodes? Parents come first, and a round begins with the root."""

    seq: Seq
    nodes: list[Node]

    def scores(self, backend: Backend, logits: mx.array) -> mx.array:
        """Add the target's own noise, so that a drafter which agrees draws the same token."""
        seq = self.seq
        positions = [len(seq.tokens) + node.depth for node in self.nodes]
        paths = [node.path for node in self.nodes] if seq.sampler.needs_paths else ()
        return seq.sampler.scores(backend, logits, positions, paths)


@runtime_checkable
class DraftsAhead(Protocol):
    def queue(self, seqs: Sequence[Seq], verdicts: Sequence[Verdict], depths: int) -> None:
        """Give the device the next round's step, behind this round's pass."""

    def is_queued(self, seq: Seq) -> bool: ...


class Drafter(Protocol):
    """A source of guesses.

    It keeps its state in `seq.drafting[name]` and finds the committed path in `seq.tokens`
    whenever it is next used. So a drafter that the budget skips does no work. A state that is a
    `Subscriber` also finds the target's hidden states queued.
    """

    name: str
    # How many nodes a step may be asked about. With 0, one step at the root offers all depths.
    breadth: int
    is_free: bool  # too cheap to be worth a decision
    is_trimmable: bool  # whether its states can go back to any length without snapshots

    def new_state(self) -> Resumable: ...

    def footprint(self, tokens: int, rows: int) -> int:
        """The most bytes that a state of so many tokens takes, during a pass of so many rows."""

    def catch_up(self, seq: Seq) -> None:
        """Take in a backlog of tokens, so that the next step costs what steps usually do."""

    def step(self, asks: Sequence[Ask]) -> None:
        """Call `offer` on every node that is asked about."""
