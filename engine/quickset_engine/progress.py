"""Tells the log how far a download or a load has got, in bytes."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import mlx.core as mx
from tqdm import tqdm

log = logging.getLogger(__name__)

LOADING_EVERY_S, DOWNLOADING_EVERY_S = 2.0, 5.0


@contextmanager
def loading(name: str, nbytes: int) -> Iterator[None]:
    """Report a load. Weights are read lazily, inside MLX, so its memory is the only measure.

    That memory also falls, whenever a copy is freed, so the most that it has reached is reported.
    """
    before, most = mx.get_active_memory(), 0

    def measure() -> tuple[float, float]:
        nonlocal most
        most = max(most, mx.get_active_memory() - before)
        return min(most, nbytes or most), nbytes

    with _reporting(f"Loading {name}", measure, LOADING_EVERY_S):
        yield


@contextmanager
def downloading(name: str, nbytes: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that any thread tells of new bytes. A terminal shows a bar, not the log."""
    lock, done = threading.Lock(), 0
    bar = tqdm(desc=name, total=nbytes, unit="B", unit_scale=True, disable=None)

    def advance(count: int) -> None:
        nonlocal done
        with lock:
            done += count
            bar.update(count)

    logged = _reporting(f"Downloading {name}", lambda: (done, nbytes), DOWNLOADING_EVERY_S)
    with bar, logged if bar.disable else nullcontext():
        yield advance


@contextmanager
def _reporting(
    what: str, measure: Callable[[], tuple[float, float]], every_s: float
) -> Iterator[None]:
    ended = threading.Event()

    def report() -> None:
        while not ended.wait(every_s):
            done, total = measure()
            of_total = f" of {total / 1e6:,.0f} MB" if total else ""
            log.info("%s: %s MB%s", what, f"{done / 1e6:,.0f}", of_total)

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
