"""What one drafter has lately cost and yielded."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

MEMORY = 7  # rounds of step costs
FIRST_REST, LONGEST_REST = 2, 128  # rounds


@dataclass
class Ledger:
    # The probabilities that a step adds below a node, best first, relative to that node's own.
    yields: list[float] = field(default_factory=list)
    # Step costs as a share of a one-row verify in the same round, so that load cancels out.
    steps: list[float] = field(default_factory=list)
    skipped: int = 0  # rounds in a row
    rest: int = FIRST_REST

    @property
    def step_cost(self) -> float:
        """The second lowest of the recent costs: slow outliers are common, fast ones are not."""
        return sorted(self.steps)[:2][-1] if self.steps else 0.0

    @property
    def is_due(self) -> bool:
        """Whether to try the drafter although it does not seem to pay."""
        return len(self.steps) < 3 or self.skipped >= self.rest

    def wake(self) -> None:
        """Another reply may be in another language, so a resting drafter is tried again soon."""
        self.rest = FIRST_REST

    def add_cost(self, cost: float) -> None:
        self.steps = [*self.steps[1 - MEMORY :], cost]

    def add_yield(self, scores: Sequence[float]) -> None:
        # After a rest, the old figures say less about the present text.
        weight = min(0.5, 0.05 * (1 + self.skipped)) if self.yields else 1.0
        pairs = zip_longest(self.yields, scores, fillvalue=0.0)
        self.yields = [old + weight * (new - old) for old, new in pairs]
        self.skipped = 0
