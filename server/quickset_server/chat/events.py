"""What a reply consists of, in no protocol's own terms. A whole reply is the collected stream."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from quickset_engine.api import Logprob, Trace


@dataclass(frozen=True)
class Echo:
    """The prompt, on request. Its first token has no logprob."""

    logprobs: Sequence[Logprob]


@dataclass(frozen=True)
class Progress:
    """Of prefill, on request. The names are llama.cpp's."""

    total: int
    cache: int
    processed: int
    time_ms: int


@dataclass(frozen=True)
class Round:
    """On request, before the events that its tokens give."""

    trace: Trace
    tokens: Sequence[int]
    pieces: Sequence[str]
    decode_ms: float  # so far


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Text:
    text: str
    logprobs: Sequence[Logprob] = ()


@dataclass(frozen=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(frozen=True)
class Arguments:
    """A piece of the JSON text of the call that started last."""

    index: int
    text: str


@dataclass(frozen=True)
class Finish:
    reason: Literal["stop", "length", "tool_calls"]
    stop: str | None = None  # the stop string that matched


Event = Echo | Progress | Round | Reasoning | Text | CallStart | Arguments | Finish


@dataclass
class Usage:
    """Summed over a request's choices, except that each prompt counts once."""

    prompt: int = 0
    cached: int = 0
    completion: int = 0
    reasoning: int = 0
    prediction_accepted: int = 0
    prediction_rejected: int = 0


def joined(events: Iterable[Event]) -> Iterator[Event]:
    """The same, with each run of text of one kind as one event."""
    for _, group in groupby(events, type):
        first, *_ = run = list(group)
        text = "".join(e.text for e in run if isinstance(e, Reasoning | Text | Arguments))
        match first:
            case Reasoning():
                yield Reasoning(text)
            case Arguments():
                yield Arguments(first.index, text)
            case Text():
                yield Text(text, [lp for e in run if isinstance(e, Text) for lp in e.logprobs])
            case _:
                yield from run


@dataclass
class Call:
    id: str
    name: str
    arguments: str = ""


@dataclass
class Answer:
    """One choice, collected."""

    reasoning: str = ""
    text: str = ""
    logprobs: list[Logprob] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    finish_reason: str | None = None

    def add(self, event: Event) -> None:
        match event:
            case Reasoning(text):
                self.reasoning += text
            case Text(text, logprobs):
                self.text += text
                self.logprobs += logprobs
            case CallStart(_, call_id, name):
                self.calls.append(Call(call_id, name))
            case Arguments(index, text):
                self.calls[index].arguments += text
            case Finish(reason):
                self.finish_reason = reason
