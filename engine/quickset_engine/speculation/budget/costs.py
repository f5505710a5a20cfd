"""What a verify pass of each size costs on this machine, now."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ...tree import MAX_ROWS

# Standard deviations of log cost: at the start, gained per round, and of one measurement.
BASE_DOUBT, BASE_DRIFT = 0.3, 0.02
SHAPE_DOUBT, SHAPE_DRIFT = 0.08, 0.004
NOISE = 0.06
SLOW_LIMIT, FAST_LIMIT = 1.5, 4.0  # surprises are cut at so many deviations: noise only ever slows

_LOG_ROWS = np.log(np.arange(1, MAX_ROWS + 1))
_KINSHIP = np.exp(-np.abs(_LOG_ROWS[:, None] - _LOG_ROWS))  # near counts tend to move together
_DRIFT = BASE_DRIFT**2 + SHAPE_DRIFT**2 * _KINSHIP


class Costs:
    """A Kalman filter over the log cost of every row count.

    Load and context length move all counts at once, so most of a surprise goes to that shared base
    and only a little to the count that was timed. Nothing assumes that cost rises with the count.
    Doubt about a count grows for as long as it goes unmeasured.
    """

    def __init__(self, measured: Mapping[int, float]) -> None:
        """Start from times in ms for some counts: lines between them, and on beyond the last."""
        counts = sorted(measured)
        times = [measured[count] for count in counts]
        if counts[-1] < MAX_ROWS:
            slope = (times[-1] - times[-2]) / (counts[-1] - counts[-2]) if counts[1:] else times[0]
            slope = max(slope, (times[-1] - times[0]) / counts[-1], 0)
            times.append(times[-1] + slope * (MAX_ROWS - counts[-1]))
            counts.append(MAX_ROWS)
        self._log_ms = np.log(np.interp(range(1, MAX_ROWS + 1), counts, times))
        self._covariance = BASE_DOUBT**2 + SHAPE_DOUBT**2 * _KINSHIP
        self._latest = 0
        self.ms = self._table(self._log_ms)  # indexed by the row count

    def observe(self, rows: int, ms: float) -> None:
        self._latest = index = rows - 1
        self._covariance += _DRIFT
        shared = self._covariance[index].copy()
        variance = shared[index] + NOISE**2
        surprise = (math.log(ms) - self._log_ms[index]) / math.sqrt(variance)
        surprise = min(max(surprise, -FAST_LIMIT), SLOW_LIMIT)
        self._log_ms += shared * (surprise / math.sqrt(variance))
        self._covariance -= shared[:, None] * (shared / variance)
        self.ms = self._table(self._log_ms)

    def optimistic(self) -> list[float]:
        """Each cost as low as it may plausibly be, next to the count that was timed last."""
        c, latest = self._covariance, self._latest
        doubt = np.sqrt(np.maximum(c.diagonal() - 2 * c[latest] + c[latest, latest], 0))
        return self._table(self._log_ms - 1.5 * doubt)

    @staticmethod
    def _table(log_ms: np.ndarray) -> list[float]:
        return [0.0, *np.exp(log_ms).tolist()]


def measure_costs(time_pass: Callable[[int], float], counts: Sequence[int]) -> dict[int, float]:
    """Time one row and these counts, in a few seconds at most."""
    measured = {1: time_pass(1)}
    spent = measured[1]
    for rows in counts:
        measured[rows] = time_pass(rows)
        spent += measured[rows]
        if spent > 4000:
            return measured
    # The first pass of each size may compile or allocate, and any pass may be disturbed.
    for _ in range(2 if spent < 1500 else 1):
        measured = {rows: min(ms, time_pass(rows)) for rows, ms in measured.items()}
    return measured
