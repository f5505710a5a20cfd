"""Turns tokens into text one at a time, and says where the reply ends."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

FinishReason = Literal["stop", "length", "abort", "error"]
Decode = Callable[[list[int]], str]
Until = Callable[[str], bool]  # takes the text of each token in turn, and says if it is the last

SURROGATES = range(0xD800, 0xE000)  # code points that no decoded text holds


def decoder(tokenizer: Any, hidden: Collection[int]) -> Decode:
    def decode(tokens: list[int]) -> str:
        shown = [token for token in tokens if token not in hidden]
        return str(tokenizer.decode(shown, clean_up_tokenization_spaces=False))

    return decode


class Detokenizer:
    """Streams text without ever splitting a character.

    A token's text depends on its neighbours (leading spaces, bytes of one character), so the newest
    tokens are decoded behind the last ones that ended cleanly.
    """

    def __init__(self, decode: Decode, context: Sequence[int] = ()) -> None:
        self._decode = decode
        self._lead = list(context)  # tokens that are only context
        while "\ufffd" in decode(self._lead):  # it is cut inside a character
            del self._lead[0]
        self._lead_text = decode(self._lead)
        self._fresh: list[int] = []
        self._sent = 0  # characters of the fresh tokens' text

    def push(self, token: int) -> str:
        self._fresh.append(token)
        text = self._text()
        whole = text.rstrip("\ufffd")
        piece = whole[self._sent :]
        self._sent += len(piece)
        if piece and whole == text:
            self._lead, self._fresh, self._sent = self._fresh, [], 0
            self._lead_text = self._decode(self._lead)
        return piece

    def finish(self) -> str:
        """What was held back in case more bytes came."""
        return self._text()[self._sent :]

    def _text(self) -> str:
        """With byte fallback, one stray byte spoils all the byte tokens before it."""
        text = self._decode(self._lead + self._fresh)
        is_intact = text.startswith(self._lead_text)
        return text[len(self._lead_text) :] if is_intact else self._decode(self._fresh)


class StopMatcher:
    """Passes text through up to the first stop string, holding back what may yet begin one.

    `hidden` has the spelling of the control tokens that show no text. One that a stop string spells
    is matched through a stand-in, a single character that is never passed on.
    """

    def __init__(self, stops: Sequence[str], hidden: Mapping[int, str] | None = None) -> None:
        named = {t: text for t, text in (hidden or {}).items() if any(text in s for s in stops)}
        self.stand_ins = dict(zip(named, map(chr, SURROGATES), strict=False))
        self._erased = dict.fromkeys(map(ord, self.stand_ins.values()))
        self._stops = {stop: stop for stop in stops}
        for stop in stops:
            form = stop
            for token, stand_in in self.stand_ins.items():
                form = form.replace(named[token], stand_in)
            self._stops[form] = stop
        self._held = ""
        self.matched: str | None = None

    def push(self, piece: str) -> str:
        text = self._held + piece
        if found := [
            (text.index(form), stop) for form, stop in self._stops.items() if form in text
        ]:
            start, self.matched = min(found)
            self._held = ""
        else:
            start = min((partial_match(text, form) for form in self._stops), default=len(text))
            self._held = text[start:]
        return text[:start].translate(self._erased)

    def finish(self) -> str:
        """Release what was held back."""
        text, self._held = self._held, ""
        return text.translate(self._erased)


def partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    start = text.find(stop[0])
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start


class OutputProcessor:
    """A reply in progress. It takes one token at a time, so rounds leave no trace in it."""

    def __init__(
        self,
        decode: Decode,
        eos: Collection[int],
        stops: StopMatcher,
        max_tokens: int,
        context: Sequence[int] = (),
        min_tokens: int = 0,
        until: Until | None = None,
    ) -> None:
        self._detokenizer = Detokenizer(decode, context)
        self._matcher = stops
        self._until = until
        self._eos = eos
        self._unstoppable = min_tokens
        self.remaining = max_tokens

    @property
    def stop(self) -> str | None:
        return self._matcher.matched

    def push(self, token: int) -> tuple[str, FinishReason | None]:
        """The text that this token releases, and the reason if the token is the last."""
        reason: FinishReason | None = None
        self.remaining -= 1
        is_eos = token in self._eos
        piece = "" if is_eos else self._detokenizer.push(token)
        if is_eos or self.remaining == 0:
            reason = "stop" if is_eos else "length"
            piece += self._detokenizer.finish()
        self._unstoppable -= 1
        matcher, text = self._matcher, piece
        if self._unstoppable < 0:
            text = matcher.push(piece if is_eos else piece + matcher.stand_ins.get(token, ""))
        text += matcher.finish() if reason else ""
        is_stopped = (self._until and self._until(text)) or matcher.matched is not None
        return text, "stop" if is_stopped else reason
