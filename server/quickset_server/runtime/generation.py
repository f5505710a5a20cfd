"""One request's jobs, and the stream of events that their updates become."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Protocol

from quickset_engine.api import Logprob, Request, Timings, Update

from ..chat.conversation import Settings
from ..chat.dialects import Reader
from ..chat.events import Answer, Echo, Event, Finish, Progress, Round, Text, Usage, joined
from .job import Choice, ClientJob, Mailbox, raise_failure


class Transcript(Protocol):
    def read(self, update: Update, usage: Usage) -> list[Event]:
        """Turn one choice's next update into events, and count its tokens."""


class ChatTranscript:
    """Feeds a reader one token at a time, so that no count or logprob depends on the rounds."""

    def __init__(self, reader: Reader, eos: set[int]) -> None:
        self._reader = reader
        self._eos = eos
        self._undecided: list[Logprob] = []  # of tokens that may yet turn out to be content

    def read(self, update: Update, usage: Usage) -> list[Event]:
        reader, events = self._reader, []
        usage.completion += len(update.tokens)
        for i, piece in enumerate(update.pieces):
            was_thinking = reader.is_thinking
            self._undecided += [p for p in update.logprobs[i : i + 1] if p.token not in self._eos]
            events += self._feed(piece)
            usage.reasoning += was_thinking or reader.is_thinking
        if update.finish_reason:
            events += self._feed("", is_last=True)
            called = reader.calls and not reader.in_call
            events.append(_finish(update, bool(called)))
        return list(joined(events))

    def _feed(self, piece: str, is_last: bool = False) -> list[Event]:
        events = self._reader.feed(piece, is_last)
        if events and isinstance(last := events[-1], Text):
            events[-1] = replace(last, logprobs=self._undecided)
        if events or (piece and not self._reader.rest):
            self._undecided = []
        return events


class PlainTranscript:
    """Text as it is, with a logprob for every token."""

    def __init__(self, echo: bool, reads_only: bool) -> None:
        self._echo = echo
        self._reads_only = reads_only

    def read(self, update: Update, usage: Usage) -> list[Event]:
        events: list[Event] = [Echo(update.prompt_logprobs)] if self._echo else []
        self._echo = False
        if self._reads_only:
            return [*events, Finish("length")]
        usage.completion += len(update.tokens)
        if update.text or update.logprobs:
            events.append(Text(update.text, update.logprobs))
        return [*events, _finish(update)] if update.finish_reason else events


def _finish(update: Update, called: bool = False) -> Finish:
    if update.finish_reason == "length":
        return Finish("length")
    return Finish("tool_calls" if called else "stop", update.stop)


class Generation:
    """`usage` and `timings` are complete once the events have ended."""

    def __init__(
        self, model: str, settings: Settings, choices: Sequence[tuple[Request, Transcript]]
    ) -> None:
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

    async def events(self) -> AsyncIterator[tuple[int, Event]]:
        """Each event with the index of its choice."""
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
            if not (update.tokens or update.finish_reason):
                done = update.cached_tokens, update.prefilled_tokens, round(self.timings.prefill_ms)
                yield index, Progress(len(job.request.prompt), *done)
                continue
            if trace := update.trace:
                yield index, Round(trace, update.tokens, update.pieces, update.timings.decode_ms)
            for event in self._transcripts[index].read(update, self.usage):
                yield index, event

    async def answers(self) -> list[Answer]:
        answers = [Answer() for _ in self.jobs]
        async for index, event in self.events():
            answers[index].add(event)
        return answers

    def _count(self, request: Request, last: Update) -> None:
        usage = self.usage
        usage.prediction_accepted += last.predicted_tokens
        usage.prediction_rejected += len(request.prediction) - last.predicted_tokens
        if request.choice == 0:
            usage.prompt += len(request.prompt)
            usage.cached += last.cached_tokens
