"""A reply as a series of parts that start, grow and stop. Responses and Messages tell it so."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from dataclasses import asdict, dataclass
from typing import Literal

from starlette.requests import Request
from starlette.responses import Response

from ..chat.conversation import Json
from ..chat.events import Arguments, CallStart, Event, Finish, Progress, Reasoning, Text
from ..config import Config
from ..http.errors import ApiError
from ..http.streaming import StreamedReply, event, whole_reply
from ..runtime.generation import Generation

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Part:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    text: str = ""  # of a call: its arguments
    is_complete: bool = False


class PartedReply(ABC):
    """A protocol says what each moment looks like, as events that have a `type`."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.parts: list[Part] = []
        self.finish: Finish | None = None

    async def send(self, http: Request, stream: bool, config: Config) -> Response:
        if stream:
            return StreamedReply(self.generation, self._frames(), config)
        return await whole_reply(self.generation, self._collect(), http)

    async def _collect(self) -> Json:
        async for _ in self._events(is_streamed=False):
            pass
        return self.whole()

    async def _frames(self) -> AsyncIterator[Json]:
        try:
            async for payload in self._events(is_streamed=True):
                yield _frame(payload)
        except ApiError as error:
            yield _frame(self.failure(error))

    async def _events(self, is_streamed: bool) -> AsyncIterator[Json]:
        for payload in self.opening():
            yield payload
        async for _, happened in self.generation.events(is_streamed):
            for payload in self._follow(happened):
                yield payload

    def _follow(self, happened: Event) -> Iterator[Json]:
        match happened:
            case Progress():
                yield self.pulse() | {"prompt_progress": asdict(happened)}
            case Reasoning(text):
                yield from self._extend("reasoning", text)
            case Text(text):
                yield from self._extend("text", text)
            case CallStart(_, call_id, name):
                yield from self._begin("call", call_id, name)
            case Arguments(_, text):
                yield from self._extend("call", text)
            case Finish(reason):
                self.finish = happened
                yield from self._end(is_complete=reason != "length")
                yield from self.closing()

    def _extend(self, kind: Kind, text: str) -> Iterator[Json]:
        if not self.parts or self.parts[-1].kind != kind:
            yield from self._begin(kind)
        self.parts[-1].text += text
        yield from self.delta(self.parts[-1], text)

    def _begin(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Json]:
        yield from self._end(is_complete=True)
        self.parts.append(Part(len(self.parts), kind, call_id, name))
        yield from self.start(self.parts[-1])

    def _end(self, is_complete: bool) -> Iterator[Json]:
        if self.parts:
            self.parts[-1].is_complete = is_complete
            yield from self.stop(self.parts[-1])

    @abstractmethod
    def opening(self) -> Iterator[Json]: ...

    @abstractmethod
    def pulse(self) -> Json:
        """An event that only says that the work goes on."""

    @abstractmethod
    def start(self, part: Part) -> Iterator[Json]: ...

    @abstractmethod
    def delta(self, part: Part, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def stop(self, part: Part) -> Iterator[Json]: ...

    @abstractmethod
    def closing(self) -> Iterator[Json]: ...

    @abstractmethod
    def failure(self, error: ApiError) -> Json: ...

    @abstractmethod
    def whole(self) -> Json:
        """The reply so far, as the body that an unstreamed request gets in the end."""


def _frame(payload: Json) -> Json:
    return {"event": payload["type"], "data": event(payload)}
