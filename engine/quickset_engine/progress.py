"""Tells the log how far a download or a load has got, in bytes."""

import io
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
from tqdm import tqdm

log = logging.getLogger(__name__)

LOADING_EVERY_S, DOWNLOADING_EVERY_S = 2.0, 5.0


@contextmanager
def loading(name: str, nbytes: int) -> Iterator[None]:
    """Weights are read lazily, inside MLX, so its memory is the only measure."""
    before = mx.get_active_memory()

    def measure() -> tuple[float, float]:
        return max(0, mx.get_active_memory() - before), nbytes

    with _reporting(f"Loading {name}", measure, LOADING_EVERY_S):
        yield


@contextmanager
def downloading(name: str) -> Iterator[Any]:
    """Yields a `tqdm_class` for the hub. On a terminal that is None: it draws its own bars."""
    bars: list[Any] = []

    class Unseen(tqdm):  # type: ignore[type-arg]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.update(file=io.StringIO(), delay=1e9)
            super().__init__(*arguments, **options)
            if options.get("unit") == "B":
                bars.append(self)

    def measure() -> tuple[float, float]:
        """One bar counts bytes received, and one bytes written, which lag but can be resumed."""
        totals = (bar.total or 0 for bar in bars)
        return max((bar.n for bar in bars), default=0), min(totals, default=0)

    if sys.stderr and sys.stderr.isatty():
        yield None
        return
    with _reporting(f"Downloading {name}", measure, DOWNLOADING_EVERY_S):
        yield Unseen


@contextmanager
def _reporting(
    what: str, measure: Callable[[], tuple[float, float]], every_s: float
) -> Iterator[None]:
    ended = threading.Event()

    def report() -> None:
        while not ended.wait(every_s):
            done, total = measure()
            of_total = f" of {total / 1e6:,.0f} MB" if total >= done else ""
            log.info("%s: %s MB%s", what, f"{done / 1e6:,.0f}", of_total)

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
