"""Applies a client's stop strings to the answer alone, and not to a thought or a call."""

from collections.abc import Callable, Sequence

from .events import Event, Text
from .formats.reader import Parse, Reader


class StoppingReader:
    """Reads a reply token by token, up to the first stop string in its answer.

    The engine runs a second one on the same text, as the request's `until`. So the reply ends at
    the very token that completes the stop string, wherever in a round that falls.
    """

    def __init__(
        self, parser: Callable[[Reader], Parse[None]], stops: Sequence[str], min_tokens: int
    ) -> None:
        self.reader = Reader(parser)
        self.stop: str | None = None  # that has matched
        self._stops = stops
        self._unstoppable = min_tokens
        self._answer = Reader(self._parse_answer)

    @property
    def is_holding(self) -> bool:
        """Whether some of the text so far has yet to become an event."""
        return bool(self.reader.rest or self._answer.rest)

    def ends_with(self, piece: str) -> bool:
        self.feed(piece)
        return self.stop is not None

    def feed(self, piece: str, is_last: bool = False) -> list[Event]:
        self._unstoppable -= 1
        if self.stop:
            return []
        if not self._stops or self._unstoppable >= 0:
            return self.reader.feed(piece, is_last)
        events: list[Event] = []
        for event in self.reader.feed(piece, is_last):
            if isinstance(event, Text):
                events += self._answer.feed(event.text)
            else:
                events += [*self._release(), event]
            if self.stop:
                return events
        return events + self._release() if is_last else events

    def _parse_answer(self, answer: Reader) -> Parse[None]:
        if (yield from answer.until(self._stops, answer.say)):
            self.stop = min(filter(answer.rest.startswith, self._stops))

    def _release(self) -> list[Event]:
        """End a run of text, and pass on what only began a stop string."""
        held, self._answer = self._answer, Reader(self._parse_answer)
        return held.feed("", is_last=True)
