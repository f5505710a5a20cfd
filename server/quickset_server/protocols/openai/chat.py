"""POST /v1/chat/completions."""

import time
from collections.abc import AsyncIterator, Sequence

from starlette.requests import Request
from starlette.responses import Response

from quickset_engine import Logprob

from ...chat.conversation import Json
from ...chat.events import Answer, Arguments, CallStart, Finish, Reasoning, Round, Text
from ...config import Config
from ...http.bodies import read_body
from ...http.streaming import StreamedReply, whole_reply
from ...runtime.generation import Generation
from ...runtime.service import Service
from .chat_schema import ChatRequest
from .envelope import Envelope, choice, token_text
from .trace import trace_field


class ChatCompletions:
    def __init__(self, service: Service, config: Config) -> None:
        self._service = service
        self._config = config

    async def create(self, http: Request) -> Response:
        arrival, info = time.perf_counter(), self._service.info
        body = await read_body(http, ChatRequest)
        settings = body.settings(info.sampling, arrival)
        generation = await self._service.chat(body.chat(), settings)
        envelope = Envelope(settings.name, info.name, generation)
        if body.stream:
            deltas, usage = self._deltas(generation), body.stream_options.include_usage
            chunks = envelope.chunks("chat.completion.chunk", deltas, usage)
            return StreamedReply(generation, chunks, self._config)
        reply = envelope.whole("chat.completion", self._choices(generation, body.logprobs))
        return await whole_reply(generation, reply, http)

    async def _deltas(self, generation: Generation) -> AsyncIterator[Json]:
        for index in range(len(generation.jobs)):
            yield choice(index, delta={"role": "assistant", "content": ""})
        async for index, event in generation.events():
            match event:
                case Round():
                    trace = trace_field(event, self._service.vocabulary)
                    yield choice(index, delta={}, trace=trace)
                case Reasoning(text):
                    yield choice(index, delta={"reasoning_content": text})
                case Text(text, entries):
                    logprobs = self._logprobs(entries) if entries else None
                    yield choice(index, logprobs, delta={"content": text})
                case CallStart(number, call_id, name):
                    call = {"index": number} | _call(call_id, name, "")
                    yield choice(index, delta={"tool_calls": [call]})
                case Arguments(number, text):
                    call = {"index": number, "function": {"arguments": text}}
                    yield choice(index, delta={"tool_calls": [call]})
                case Finish(reason):
                    yield choice(index, finish=reason, delta={})

    async def _choices(self, generation: Generation, with_logprobs: bool) -> list[Json]:
        return [
            choice(
                index,
                self._logprobs(answer.logprobs) if with_logprobs else None,
                answer.finish_reason,
                message=_message(answer),
            )
            for index, answer in enumerate(await generation.answers())
        ]

    def _logprobs(self, entries: Sequence[Logprob]) -> Json:
        def describe(token: int, logprob: float) -> Json:
            data = self._service.vocabulary.bytes_of(token)
            return {"token": token_text(data), "logprob": logprob, "bytes": list(data)}

        content = [
            describe(e.token, e.logprob) | {"top_logprobs": [describe(*top) for top in e.top]}
            for e in entries
        ]
        return {"content": content, "refusal": None}


def _message(answer: Answer) -> Json:
    message: Json = {"role": "assistant", "content": answer.text, "refusal": None}
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    if answer.calls:
        message["content"] = answer.text or None
        message["tool_calls"] = [_call(c.id, c.name, c.arguments) for c in answer.calls]
    return message


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
