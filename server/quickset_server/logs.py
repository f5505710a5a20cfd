"""The log's format, and a limit on how fast any one warning can fill it."""

import logging
import re
from dataclasses import dataclass

BURST = 20
WINDOW_S = 10.0
# A long run of hexadecimal digits, unless it is a revision in the path of a downloaded model.
ID = re.compile(r"(?i)(?<![0-9a-f])(?<!/snapshots/)([0-9a-f]{8})[0-9a-f]{12,}")


class Discreet(logging.Formatter):
    """Cuts ids short in any line, since a response's id is all it takes to fetch a conversation."""

    def format(self, record: logging.LogRecord) -> str:
        return ID.sub(r"\1...", super().format(record))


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
    handler.setFormatter(Discreet("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    for package in "quickset_server", "quickset_engine":
        logging.getLogger(package).setLevel(logging.INFO)
