"""POST /v1/chat/completions."""

import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from quickset_engine.api import Logprob, Vocabulary

from ...chat.conversation import Json
from ...chat.events import (
    Answer,
    Arguments,
    Call,
    CallStart,
    Finish,
    Progress,
    Reasoning,
    Round,
    Text,
)
from ...config import Config
from ...http.bodies import read_body
from ...http.streaming import StreamedReply, whole_reply
from ...runtime.generation import Generation
from ...runtime.services import Services
from ..documents import Documents
from .chat_schema import ChatRequest
from .chat_tools import custom_input
from .envelope import Envelope, choice, logprob_entry
from .trace import trace_field


class ChatCompletions:
    def __init__(self, services: Services, documents: Documents, config: Config) -> None:
        self._services = services
        self._documents = documents
        self._config = config

    async def create(self, http: Request) -> Response:
        arrival = time.perf_counter()
        body = await read_body(http, ChatRequest)
        service = await self._services.language(body.model)
        settings = body.settings(service.info.sampling, arrival)
        generation = await service.chat(await self._documents.chat(body), settings)
        custom = {tool.custom.name for tool in body.tools if tool.type == "custom" and tool.custom}
        envelope = Envelope(settings.name, service.info.name, generation)
        choices = Choices(generation, service.vocabulary, custom)
        if body.stream:
            deltas, usage = choices.deltas(), body.stream_options.include_usage
            chunks = envelope.chunks("chat.completion.chunk", deltas, usage)
            return StreamedReply(generation, chunks, self._config)
        reply = envelope.whole("chat.completion", choices.whole(body.logprobs))
        return await whole_reply(generation, reply, http)

    async def count_tokens(self, http: Request) -> Json:
        body = await read_body(http, ChatRequest)
        service = await self._services.language(body.model)
        return {"input_tokens": len(await service.prompt(await self._documents.chat(body)))}

    async def apply_template(self, http: Request) -> Json:
        body = await read_body(http, ChatRequest)
        service = await self._services.language(body.model)
        return {
            "prompt": await service.decode(await service.prompt(await self._documents.chat(body)))
        }


class Choices:
    def __init__(self, generation: Generation, vocabulary: Vocabulary, custom: set[str]) -> None:
        self._generation, self._vocabulary, self._custom = generation, vocabulary, custom

    async def deltas(self) -> AsyncIterator[Json]:
        generation, custom = self._generation, self._custom
        held: dict[int, tuple[int, Call]] = {}  # a custom call's input is known once it is whole
        for index in range(len(generation.jobs)):
            yield choice(index, delta={"role": "assistant", "content": ""})
        async for index, event in generation.events():
            if isinstance(event, CallStart | Finish) and index in held:
                number, made = held.pop(index)
                yield choice(index, delta={"tool_calls": [{"index": number} | _call(made, custom)]})
            match event:
                case Progress():
                    yield choice(index, delta={}, prompt_progress=asdict(event))
                case Round():
                    trace = trace_field(event, self._vocabulary)
                    yield choice(index, delta={}, trace=trace)
                case Reasoning(text):
                    yield choice(index, delta={"reasoning_content": text})
                case Text(text, entries):
                    logprobs = self._logprobs(entries) if entries else None
                    yield choice(index, logprobs, delta={"content": text})
                case CallStart(number, call_id, name) if name in custom:
                    held[index] = number, Call(call_id, name)
                case Arguments(_, text) if index in held:
                    held[index][1].arguments += text
                case CallStart(number, call_id, name):
                    call = {"index": number} | _call(Call(call_id, name), custom)
                    yield choice(index, delta={"tool_calls": [call]})
                case Arguments(number, text):
                    call = {"index": number, "function": {"arguments": text}}
                    yield choice(index, delta={"tool_calls": [call]})
                case Finish(reason):
                    yield choice(index, finish=reason, delta={})

    async def whole(self, with_logprobs: bool) -> list[Json]:
        return [
            choice(
                index,
                self._logprobs(answer.logprobs) if with_logprobs else None,
                answer.finish_reason,
                message=_message(answer, self._custom),
            )
            for index, answer in enumerate(await self._generation.answers())
        ]

    def _logprobs(self, entries: Sequence[Logprob]) -> Json:
        listed = partial(partial, logprob_entry, self._vocabulary)
        return {"content": lambda: [*map(listed, entries)], "refusal": None}


def _message(answer: Answer, custom: set[str]) -> Json:
    message: Json = {"role": "assistant", "content": answer.text, "refusal": None}
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    if answer.calls:
        message["content"] = answer.text or None
        message["tool_calls"] = [_call(made, custom) for made in answer.calls]
    return message


def _call(made: Call, custom: set[str]) -> Json:
    if made.name in custom:
        kind, given = "custom", {"input": custom_input(made.arguments)}
    else:
        kind, given = "function", {"arguments": made.arguments}
    return {"id": made.id, "type": kind, kind: {"name": made.name} | given}
