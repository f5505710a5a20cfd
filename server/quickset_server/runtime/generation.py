"""One request's jobs, and the stream of events that their updates become."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Protocol

from quickset_engine.api import Logprob, Request, Timings, Update

from ..chat.conversation import Settings
from ..chat.dialects import Dialect
from ..chat.events import (
    Answer,
    CallStart,
    Echo,
    Event,
    Finish,
    Progress,
    Round,
    Text,
    Usage,
    joined,
)
from .job import Choice, ClientJob, Mailbox, raise_failure


class Transcript(Protocol):
    def preview(self, text: str) -> None:
        """Look at the whole text of a choice that is not streamed, before its first update."""

    def read(self, update: Update, usage: Usage) -> list[Event]:
        """Turn one choice's next update into events, and count its tokens."""


class ChatTranscript:
    """Feeds a reader one token at a time, so that no count or logprob depends on the rounds."""

    def __init__(self, dialect: Dialect, settings: Settings, eos: set[int]) -> None:
        self._dialect = dialect
        self._reading = dialect.new_reader(settings)
        self._eos = eos
        self._has_called = False
        self._undecided: list[Logprob] = []  # of tokens that may yet turn out to be content

    def preview(self, text: str) -> None:
        self._reading.reader.feed(self._dialect.missing_opener(text))

    def read(self, update: Update, usage: Usage) -> list[Event]:
        reader, events = self._reading.reader, []
        usage.completion += len(update.tokens)
        for i, piece in enumerate(update.pieces):
            was_thinking = reader.is_thinking
            self._undecided += [p for p in update.logprobs[i : i + 1] if p.token not in self._eos]
            events += self._feed(piece)
            usage.reasoning += was_thinking or reader.is_thinking
        if update.finish_reason:
            events += self._feed("", is_last=True)
            events.append(self._finish(update))
        return list(joined(events))

    def _finish(self, last: Update) -> Finish:
        """A call that is cut off gets "length" whatever cut it: no other reason says unfinished."""
        reader, stop = self._reading.reader, self._reading.stop
        if not stop and (reader.in_call or last.finish_reason == "length"):
            return Finish("length")
        return Finish("tool_calls") if self._has_called else Finish("stop", stop or last.stop)

    def _feed(self, piece: str, is_last: bool = False) -> list[Event]:
        events = self._reading.feed(piece, is_last)
        self._has_called |= any(isinstance(event, CallStart) for event in events)
        if events and isinstance(last := events[-1], Text):
            events[-1] = replace(last, logprobs=self._undecided)
        if events or (piece and not self._reading.is_holding):
            self._undecided = []
        return events


class PlainTranscript:
    """Text as it is, with a logprob for every token."""

    def __init__(self, echo: bool, reads_only: bool) -> None:
        self._echo = echo
        self._reads_only = reads_only

    def preview(self, text: str) -> None:
        pass

    def read(self, update: Update, usage: Usage) -> list[Event]:
        events: list[Event] = [Echo(update.prompt_logprobs)] if self._echo else []
        self._echo = False
        if self._reads_only:
            return [*events, Finish("length")]
        usage.completion += len(update.tokens)
        if update.text or update.logprobs:
            events.append(Text(update.text, update.logprobs))
        if update.finish_reason:
            is_cut = update.finish_reason == "length"
            events.append(Finish("length") if is_cut else Finish("stop", update.stop))
        return events


class Generation:
    """`usage` and `timings` are complete once the events have ended."""

    def __init__(
        self, model: str, settings: Settings, choices: Sequence[tuple[Request, Transcript]]
    ) -> None:
        self.sampling = choices[0][0].sampling
        self.usage = Usage()
        self.timings = Timings()  # of the choice that was updated last
        self._mailbox: Mailbox = asyncio.Queue()
        self._transcripts = [transcript for _, transcript in choices]
        self.jobs: list[ClientJob] = [
            Choice(settings.name, model, r, self._mailbox, settings.note) for r, _ in choices
        ]

    def abandon(self) -> None:
        for job in self.jobs:
            job.abandon()

    async def events(self, is_streamed: bool = True) -> AsyncIterator[tuple[int, Event]]:
        """Yield each event with the index of its choice.

        A reply that is not streamed is read once it is whole, since its end may explain its start.
        """
        async for index, update in self._updates() if is_streamed else self._previewed():
            if not (update.tokens or update.finish_reason):
                done = update.cached_tokens, update.prefilled_tokens, round(self.timings.prefill_ms)
                yield index, Progress(len(self.jobs[index].request.prompt), *done)
                continue
            if trace := update.trace:
                yield index, Round(trace, update.tokens, update.pieces, update.timings.decode_ms)
            for event in self._transcripts[index].read(update, self.usage):
                yield index, event

    async def answers(self) -> list[Answer]:
        answers = [Answer() for _ in self.jobs]
        async for index, event in self.events(is_streamed=False):
            answers[index].add(event)
        return answers

    async def _updates(self) -> AsyncIterator[tuple[int, Update]]:
        unfinished = {job: index for index, job in enumerate(self.jobs)}
        while unfinished:
            if not self._mailbox.empty():  # `get` would not let other requests have a turn
                await asyncio.sleep(0)
            job, update = await self._mailbox.get()
            raise_failure(update)
            index, self.timings = unfinished[job], update.timings
            if update.finish_reason:
                del unfinished[job]
                self._count(job.request, update)
            yield index, update

    async def _previewed(self) -> AsyncIterator[tuple[int, Update]]:
        held: list[list[Update]] = [[] for _ in self.jobs]
        async for index, last in self._updates():
            held[index].append(last)
            if last.finish_reason:
                self._transcripts[index].preview("".join(update.text for update in held[index]))
                for update in held[index]:
                    yield index, update
                    await asyncio.sleep(0)

    def _count(self, request: Request, last: Update) -> None:
        usage = self.usage
        usage.prediction_accepted += last.predicted_tokens
        usage.prediction_rejected += len(request.prediction) - last.predicted_tokens
        if request.choice == 0:
            usage.prompt += len(request.prompt)
            usage.cached += last.cached_tokens
