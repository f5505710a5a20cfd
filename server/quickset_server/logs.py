"""The log's format, and a limit on how fast any one warning can fill it."""

import logging
from dataclasses import dataclass

BURST = 20
WINDOW_S = 10.0


@dataclass
class Window:
    start: float
    count: int = 0


class Throttle(logging.Filter):
    """Passes so many warnings from each line of code in a window. The next says what was lost."""

    def __init__(self) -> None:
        super().__init__()
        self._windows: dict[tuple[str, int], Window] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        source = record.pathname, record.lineno
        window = self._windows.setdefault(source, Window(record.created))
        if not 0 <= record.created - window.start < WINDOW_S:
            if window.count > BURST:
                record.msg = f"{record.msg} ({window.count - BURST} such lines were left out)"
            window.start, window.count = record.created, 0
        window.count += 1
        return window.count <= BURST


def set_up_logging() -> None:
    handler = logging.StreamHandler()
    handler.addFilter(Throttle())
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S", handlers=[handler]
    )
    for package in "quickset_server", "quickset_engine":
        logging.getLogger(package).setLevel(logging.INFO)
