"""From a drafter's confidence to the chance that the target agrees."""

import math
from dataclasses import dataclass
from functools import cache

MAX_DEPTH = 8  # deeper nodes are rare, so they share a curve
DRIFT = 2e-5  # variance gained per label, so that old text is slowly forgotten
PRIOR_A, PRIOR_B = 1.0, 0.1  # variances


def logit(q: float) -> float:
    q = min(q, 1 - 1e-4) if q > 1e-4 else 1e-4  # also for NaN
    return math.log(q / (1 - q))


def sigmoid(z: float) -> float:
    return 0.5 + 0.5 * math.tanh(0.5 * z)


@dataclass(slots=True)
class Curve:
    """p = sigmoid(a + b * logit q), fitted online. It starts at p = q.

    A Gaussian belief about (a, b) sets the size of each step: large while labels are few, then
    small. Each label costs one update, and none is stored.
    """

    a: float = 0.0
    b: float = 1.0
    var_a: float = PRIOR_A
    var_b: float = PRIOR_B
    cov: float = 0.0

    def predict(self, x: float) -> float:
        return sigmoid(self.a + self.b * x)

    def observe(self, x: float, accepted: bool) -> None:
        pull_a, pull_b = self.var_a + self.cov * x, self.cov + self.var_b * x
        variance = pull_a + pull_b * x  # of a + b * x
        p = self.predict(x)
        # A logistic loss curves by at most 1/4, so this step cannot overshoot.
        step = (accepted - p) / (1 + variance / 4)
        self.a += pull_a * step
        self.b += pull_b * step
        p = self.predict(x)
        shrink = p * (1 - p) / (1 + variance * p * (1 - p))
        self.var_a += DRIFT * (1 - self.var_a / PRIOR_A) - shrink * pull_a * pull_a
        self.var_b += DRIFT * (1 - self.var_b / PRIOR_B) * PRIOR_B - shrink * pull_b * pull_b
        self.cov -= DRIFT * self.cov + shrink * pull_a * pull_b


class Calibration:
    """A curve for each depth and each class of guess.

    A guess's class is who offered it, and whether another source offered only other tokens there.
    """

    def __init__(self, curves: dict[str, Curve] | None = None) -> None:
        self.curves = curves or {}

    def curve(self, sources: tuple[str, ...], disputed: bool, depth: int) -> Curve:
        key = _name(sources, disputed, depth)
        return self.curves.get(key) or self.curves.setdefault(key, Curve())


@cache
def _name(sources: tuple[str, ...], disputed: bool, depth: int) -> str:
    return f"{'+'.join(sources)}{' disputed' if disputed else ''} {min(depth, MAX_DEPTH)}"
