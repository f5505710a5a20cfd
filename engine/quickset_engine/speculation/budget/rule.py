"""Which row count to verify, given what each would gain and cost."""

from collections.abc import Mapping, Sequence
from itertools import accumulate


def expected_tokens(
    scores: Sequence[float], anchors: int, counts: Sequence[int]
) -> dict[int, float]:
    """E(n) for each allowed count n, from the nodes' path probabilities in falling order.

    Each anchor yields a token for certain, and each further row yields its node's probability. The
    anchors alone are always a choice. Counts beyond the first that holds every node gain nothing.
    """
    sums = list(accumulate(scores, initial=float(anchors)))
    gains = {anchors: sums[0]}
    for rows in counts if scores else ():
        if rows > anchors:
            gains[rows] = sums[min(rows - anchors, len(scores))]
            if rows - anchors >= len(scores):
                break
    return gains


def merits(
    gains: Mapping[int, float],
    costs: Mapping[int, float] | Sequence[float],
    rate: float | None,
    spent: float = 0.0,
) -> dict[int, float]:
    """What each count is worth, with `spent` ms gone on drafting. The largest wins.

    At first that is tokens per ms. But the best ratio in each round is not the best ratio overall:
    a promising round deserves more time. So once the recent `rate` is known, time is priced at the
    tokens that it would yield elsewhere.
    """
    if rate is None:
        return {rows: gain / (costs[rows] + spent) for rows, gain in gains.items()}
    return {rows: gain - rate * (costs[rows] + spent) for rows, gain in gains.items()}
