"""One choice of a request, on its way through the engine thread."""

import asyncio
import logging
from contextlib import suppress

from quickset_engine import Request, Update

log = logging.getLogger(__name__)

# The engine never waits for a reader. The replies' length limits what can pile up here.
Mailbox = asyncio.Queue[tuple["Job", Update]]


class Job:
    """Made on the event loop. The engine thread only delivers."""

    def __init__(
        self, name: str, model: str, request: Request, mailbox: Mailbox, note: str
    ) -> None:
        self.name = name
        self.model = model
        self.request = request
        self.completion_tokens = 0
        self.abandoned = False
        self._note = note
        self._loop = asyncio.get_running_loop()
        self._mailbox = mailbox

    def abandon(self) -> None:
        """Nobody is listening any more."""
        self.abandoned = True

    def deliver(self, update: Update) -> None:
        self.completion_tokens += len(update.tokens)
        if update.finish_reason:
            self._log(update)
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._mailbox.put_nowait, (self, update))

    def _log(self, update: Update) -> None:
        t = update.timings
        speed = (self.completion_tokens - 1) / t.decode_ms * 1e3 if t.decode_ms else 0
        log.info(
            f"{self.name} finish={update.finish_reason} prompt={len(self.request.prompt)}"
            f" completion={self.completion_tokens} ttft_ms={t.ttft_ms:.0f}"
            f" decode_ms={t.decode_ms:.0f} tokens/s={speed:.1f}"
            f" tokens/round={t.tokens_per_round:.2f} rows={t.mean_rows:.1f}{self._note}"
        )
