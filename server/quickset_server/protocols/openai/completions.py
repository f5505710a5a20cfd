"""POST /v1/completions."""

import codecs
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict
from typing import Annotated, Any

from pydantic import Field, PlainValidator
from starlette.requests import Request
from starlette.responses import Response

from quickset_engine.api import MAX_TOP, Logprob, Sampling, Vocabulary

from ...chat.completion import Completion
from ...chat.conversation import Json, Prompt, Settings
from ...chat.events import Echo, Finish, Progress, Text
from ...config import Config
from ...http.bodies import read_body
from ...http.streaming import StreamedReply, whole_reply
from ...http.threads import off_loop
from ...runtime.generation import Generation
from ...runtime.service import Service
from ...runtime.services import Services
from ..parameters import TokenCount
from .constraints import Constrained
from .envelope import Envelope, choice, token_text

COLUMNS = "tokens", "token_logprobs", "top_logprobs", "text_offset"


def _prompts(value: Any) -> list[Prompt]:
    def is_prompt(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and {*map(type, item)} <= {int})

    if is_prompt(value):
        return [value]
    if isinstance(value, list) and all(map(is_prompt, value)):
        return value
    raise ValueError("must be a string, a list of token ids, or a list of either")


class CompletionRequest(Constrained):
    prompt: Annotated[list[Prompt], PlainValidator(_prompts, Prompt | list[Prompt])]
    suffix: str | None = None
    max_tokens: TokenCount = 16
    echo: bool = False
    logprobs: Annotated[int | None, Field(ge=0, le=MAX_TOP)] = None

    def completion(self) -> Completion:
        return Completion(prompts=self.prompt, suffix=self.suffix, echo=self.echo, **self.demand())

    def settings(self, defaults: Sampling, arrival: float) -> Settings:
        limits: Json = {"max_tokens": self.max_tokens, "logprobs": self.logprobs}
        return self._settings("cmpl-", defaults, arrival=arrival, **limits)


class Completions:
    def __init__(self, services: Services, config: Config) -> None:
        self._services = services
        self._config = config

    async def create(self, http: Request) -> Response:
        arrival = time.perf_counter()
        body = await read_body(http, CompletionRequest)
        service = await self._services.language(body.model)
        settings = body.settings(service.info.sampling, arrival)
        generation = await service.complete(await off_loop(body.completion), settings)
        envelope = Envelope(settings.name, service.info.name, generation)
        pieces = self._pieces(service, generation, body)
        if body.stream:
            chunks = envelope.chunks("text_completion", pieces, body.stream_options.include_usage)
            return StreamedReply(generation, chunks, self._config)
        return await whole_reply(
            generation, envelope.whole("text_completion", _collect(pieces)), http
        )

    async def _pieces(
        self, service: Service, generation: Generation, body: CompletionRequest
    ) -> AsyncIterator[Json]:
        pages = await off_loop(self._pages, service, generation, body)
        async for index, event in generation.events():
            match event:
                case Progress():
                    yield choice(index, text="", prompt_progress=asdict(event))
                case Echo(entries):
                    table = await off_loop(pages[index].echo, entries)
                    yield choice(index, table, text=pages[index].prompt)
                case Text(text, entries):
                    yield choice(index, pages[index].table(entries), text=text)
                case Finish(reason):
                    yield choice(index, pages[index].table([]), reason, text="")

    def _pages(
        self, service: Service, generation: Generation, body: CompletionRequest
    ) -> list["Page"]:
        decode, vocabulary = service.prompter.decode, service.vocabulary
        is_shown = body.echo or body.logprobs is not None
        texts = [p if isinstance(p, str) else decode(p) if is_shown else "" for p in body.prompt]
        return [
            Page(vocabulary, texts[index // body.n], job.request.prompt, body.logprobs)
            for index, job in enumerate(generation.jobs)
        ]


async def _collect(pieces: AsyncIterator[Json]) -> list[Json]:
    choices: dict[int, Json] = {}
    async for piece in pieces:
        if (whole := choices.setdefault(piece["index"], piece)) is not piece:
            whole["text"] += piece["text"]
            whole["finish_reason"] = piece["finish_reason"]
            for name, column in (piece["logprobs"] or {}).items():
                whole["logprobs"][name] += column
    return [choices[index] for index in sorted(choices)]


class Page:
    """One choice's logprobs. Offsets count characters, from the start of the prompt."""

    def __init__(
        self, vocabulary: Vocabulary, prompt: str, tokens: Sequence[int], top: int | None
    ) -> None:
        self.prompt = prompt
        self._tokens = tokens
        self._bytes_of = vocabulary.bytes_of
        self._is_wanted = top is not None
        self._offset = len(self.prompt)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def echo(self, entries: Sequence[Logprob]) -> Json | None:
        if not self._is_wanted:
            return None
        # What the tokenizer has put before the text takes up no room.
        self._offset -= len(b"".join(map(self._bytes_of, self._tokens)).decode(errors="replace"))
        return self._table(
            [self._row(self._tokens[0], None), *(self._row(e.token, e) for e in entries)]
        )

    def table(self, entries: Sequence[Logprob]) -> Json | None:
        return self._table([self._row(e.token, e) for e in entries]) if self._is_wanted else None

    @staticmethod
    def _table(rows: list[tuple[Any, ...]]) -> Json:
        return {name: [row[i] for row in rows] for i, name in enumerate(COLUMNS)}

    def _row(self, token: int, entry: Logprob | None) -> tuple[Any, ...]:
        data, offset = self._bytes_of(token), max(0, self._offset)
        self._offset += len(self._decoder.decode(data))
        if not entry:
            return token_text(data), None, None, offset
        listed = [*entry.top, (token, entry.logprob)]
        top = {token_text(self._bytes_of(other)): logprob for other, logprob in listed}
        return token_text(data), entry.logprob, top, offset
