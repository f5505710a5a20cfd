"""Decides how much to draft and how many rows to verify, from measurements on this machine."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from .calibration import Calibration
from .costs import Costs
from .ledger import FIRST_REST, LONGEST_REST, Ledger
from .rule import expected_tokens, merits

RATE_MEMORY = 0.9  # per round
# A draft model guesses nearly as well from a few recent tokens as from all. So reading what it has
# missed may take only this share of the time of a usual reply, or of what is left of this one.
READING_SHARE, USUAL_REPLY, LEAST_BACKLOG = 0.02, 128, 32
PROBE_EVERY = 16  # rounds


class Budget:
    """Scores are always the path probabilities of a round's nodes, of all sequences, best first."""

    def __init__(self, counts: Sequence[int], costs: Costs) -> None:
        self.counts = counts
        self.costs = costs
        self.calibrations: defaultdict[str, Calibration] = defaultdict(Calibration)
        self.ledgers: defaultdict[str, Ledger] = defaultdict(Ledger)
        self._rounds = 0
        self._probing = False
        # Recent tokens, and their time in one-row passes. In that unit a burst of load, which
        # raises every cost and lowers the rate alike, changes no decision.
        self._tokens = self._passes = 0.0

    @property
    def rate(self) -> float | None:
        """Recent tokens per ms."""
        return self._tokens / (self._passes * self.costs.ms[1]) if self._passes else None

    def choose_rows(self, scores: Sequence[float], anchors: int, spent_ms: float = 0.0) -> int:
        # Now and then doubt counts in a count's favour, so that stale ones get measured again.
        costs = self.costs.optimistic() if self._probing else self.costs.ms
        worth = merits(self._gains(scores, anchors), costs, self.rate, spent_ms)
        return max(worth, key=worth.__getitem__)

    def least_score(self, scores: Sequence[float], anchors: int) -> float:
        """Return the score of the last of these nodes that is worth a row, or 1 if none is."""
        worth = merits(self._gains(scores, anchors), self.costs.ms, self.rate)
        return min(scores[: max(worth, key=worth.__getitem__) - anchors], default=1.0)

    def backlog(self, drafter: str, remaining: int) -> int:
        """Return how many tokens a draft model can afford to read before it guesses."""
        ms, most = self.costs.ms, self.counts[-1]
        # Its rows are taken to be as much cheaper than its steps as the target's are.
        price = self.ledgers[drafter].step_cost * ms[most] / most / ms[1]
        return max(
            LEAST_BACKLOG, int(price and READING_SHARE * min(remaining, USUAL_REPLY) / price)
        )

    def should_start(
        self, drafter: str, scores: Sequence[float], openings: Sequence[float], anchors: int
    ) -> bool:
        """Whether to use a drafter in this round. A skipped one is tried at growing intervals."""
        ledger = self.ledgers[drafter]
        # The rate lags: after a run of easy text it would price the drafter out of the hard text
        # that follows. So beating what this round can do without the drafter is enough.
        alone = self._best(scores, anchors, None)
        if self._pays(ledger, scores, openings, anchors, min(self.rate or alone, alone)):
            ledger.rest = FIRST_REST
            return True
        if ledger.is_due:
            ledger.rest = min(2 * ledger.rest, LONGEST_REST)
            self._probing = True
            return True
        ledger.skipped += 1
        return False

    def pays_alone(self, drafter: str, anchors: int) -> bool:
        """Whether a step would pay in a round for which there is no other guess."""
        ledger, plain = self.ledgers[drafter], self._best([], anchors, None)
        return not ledger.is_due and self._pays(ledger, [], [1.0] * anchors, anchors, plain)

    def should_continue(
        self, drafter: str, scores: Sequence[float], openings: Sequence[float], anchors: int
    ) -> bool:
        """Whether one more step pays.

        The step would look below some nodes. `openings` has, for each, the chance that the reply
        gets there and then leaves the guesses made so far.
        """
        ledger = self.ledgers[drafter]
        rate = self.rate or self._best(scores, anchors, None)
        return bool(ledger.steps) and self._pays(ledger, scores, openings, anchors, rate)

    def record(
        self,
        rows: int,
        verify_ms: float | None,
        steps_ms: Mapping[str, Sequence[float]],
        tokens: int,
    ) -> None:
        """Learn from a finished round. One whose pass could not be timed only adds to the rate."""
        if verify_ms:
            self.costs.observe(rows, verify_ms)
        passes = verify_passes = self.costs.ms[rows] / self.costs.ms[1]
        for drafter, times in steps_ms.items():
            ledger = self.ledgers[drafter]
            if verify_ms:
                ledger.add_cost(sum(times) / len(times) / verify_ms * verify_passes)
            passes += len(times) * ledger.step_cost
        self._tokens = RATE_MEMORY * self._tokens + tokens
        self._passes = RATE_MEMORY * self._passes + passes
        self._rounds += 1
        self._probing = self._rounds % PROBE_EVERY == 0

    def _pays(
        self,
        ledger: Ledger,
        scores: Sequence[float],
        openings: Sequence[float],
        anchors: int,
        rate: float,
    ) -> bool:
        hopes = [opening * share for opening in openings for share in ledger.yields]
        hoped = sorted([*scores, *hopes], reverse=True)
        gain = self._best(hoped, anchors, rate) - self._best(scores, anchors, rate)
        return gain > rate * ledger.step_cost * self.costs.ms[1]

    def _best(self, scores: Sequence[float], anchors: int, rate: float | None) -> float:
        return max(merits(self._gains(scores, anchors), self.costs.ms, rate).values())

    def _gains(self, scores: Sequence[float], anchors: int) -> dict[int, float]:
        """With the whole tree padded to a power of two as well, which can be the cheaper pass."""
        gains = expected_tokens(scores, anchors, self.counts)
        rows = max(gains)
        if (padded := 1 << (rows - 1).bit_length()) in self.counts:
            gains[padded] = gains[rows]
        return gains
