"""POST /api/chat, /api/generate, /api/embed and /api/embeddings."""

import time
from collections.abc import AsyncGenerator, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ...chat.conversation import Json, decoded
from ...chat.events import Answer, CallStart, Event, Finish, Reasoning, Text
from ...chat.truncation import truncated
from ...http.bodies import read_body
from ...http.streaming import LinesReply, whole_reply
from ...runtime.generation import Generation
from ...runtime.service import Service
from ...runtime.services import Services
from ..documents import Documents
from ..openai.embeddings import embed
from ..openai.envelope import logprob_entry
from .schema import KeptAlive, OllamaChat, OllamaEmbed, OllamaEmbeddings, OllamaGenerate


class Replies:
    def __init__(self, services: Services, documents: Documents) -> None:
        self._services, self._documents = services, documents

    async def chat(self, http: Request) -> Response:
        return await self._reply(http, OllamaChat)

    async def generate(self, http: Request) -> Response:
        return await self._reply(http, OllamaGenerate)

    async def embed(self, http: Request) -> Response:
        return await self._embed(http, OllamaEmbed)

    async def embeddings(self, http: Request) -> Response:
        return await self._embed(http, OllamaEmbeddings)

    async def _reply(self, http: Request, schema: type[OllamaChat]) -> Response:
        arrival, body = time.perf_counter(), await read_body(http, schema)
        if body.is_empty:
            reason = await self._load_or_unload(body.model, body)
            return JSONResponse(_piece(body, Answer()) | {"done": True, "done_reason": reason})
        service = await self._services.language(body.model)
        settings = body.settings(service.info.sampling, arrival)
        if isinstance(body, OllamaGenerate) and (completion := body.completion()):
            generation = await service.complete(completion, settings)
        else:
            body = body.as_chat() if isinstance(body, OllamaGenerate) else body
            chat, capacity = await self._documents.chat(body), service.info.capacity
            if body.truncate:
                chat = await truncated(chat, service.prompt, capacity, settings.max_tokens)
            generation = await service.chat(chat, settings)
        self._services.keep_alive(service.offer, body.keep_alive_s)
        reply = Reply(body, service, generation)
        if body.stream:
            return LinesReply(generation, reply.pieces())
        return await whole_reply(generation, reply.whole(), http)

    async def _load_or_unload(self, name: str, body: KeptAlive, kind: str = "language") -> str:
        offer = await self._services.find(name, kind)
        if body.keep_alive_s == 0:
            await self._services.unload(offer)
            return "unload"
        await self._services.load(offer)
        self._services.keep_alive(offer, body.keep_alive_s)
        return "load"

    async def _embed(self, http: Request, schema: type[OllamaEmbed]) -> Response:
        arrival, body = time.perf_counter(), await read_body(http, schema)

        def written(vectors: Any, tokens: int) -> Json:
            if isinstance(body, OllamaEmbeddings):
                return {"embedding": vectors[0].tolist() if tokens else []}
            counts = {"total_duration": _since(arrival), "prompt_eval_count": tokens}
            return {"model": body.model, "embeddings": [v.tolist for v in vectors], **counts}

        service = await self._services.encoder(body.model, "embedding")
        if not body.input:
            await self._load_or_unload(body.model, body, "embedding")
            return JSONResponse(written([], 0))
        task = await embed(service, body, truncates=True)
        self._services.keep_alive(service.offer, body.keep_alive_s)

        async def reply() -> Json:
            return written(await task.outcome(), task.prompt_tokens)

        return await whole_reply(task, reply(), http)


class Reply:
    def __init__(self, body: OllamaChat, service: Service, generation: Generation) -> None:
        self._body, self._generation = body, generation
        self._piece = partial(_piece, body)
        self._vocabulary = service.vocabulary

    async def whole(self) -> Json:
        (answer,) = await self._generation.answers()
        return self._piece(answer) | self._logprobs(answer) | self._ending(answer)

    async def pieces(self) -> AsyncGenerator[Json, None]:
        answer = Answer()
        async for _, event in self._generation.events():
            for part in self._parts(event, answer):
                yield self._piece(part, len(answer.calls) - 1) | self._logprobs(part)
            answer.add(event)
        yield self._piece(Answer()) | self._ending(answer)

    @staticmethod
    def _parts(event: Event, before: Answer) -> Iterator[Answer]:
        """A call is sent once it is whole."""
        if before.calls and isinstance(event, CallStart | Finish):
            yield Answer(calls=before.calls[-1:])
        if isinstance(event, Reasoning | Text):
            (part := Answer()).add(event)
            yield part

    def _logprobs(self, answer: Answer) -> Json:
        entries = [partial(logprob_entry, self._vocabulary, entry) for entry in answer.logprobs]
        return {"logprobs": entries} if entries else {}

    def _ending(self, answer: Answer) -> Json:
        usage, timings, body = self._generation.usage, self._generation.timings, self._body
        context: Json = {}
        if isinstance(body, OllamaGenerate) and body.messages:
            context["context"] = body.context_after(answer.text)
        return context | {
            "done": True,
            "done_reason": "length" if answer.finish_reason == "length" else "stop",
            "total_duration": _nanoseconds(timings.ttft_ms + timings.decode_ms),
            "load_duration": _nanoseconds(timings.queue_ms),
            "prompt_eval_count": usage.prompt,
            "prompt_eval_duration": _nanoseconds(timings.prefill_ms),
            "eval_count": usage.completion,
            "eval_duration": _nanoseconds(timings.decode_ms),
        }


def _piece(body: OllamaChat, answer: Answer, first_call: int = 0) -> Json:
    """Arguments are an object here, so a call that was cut off cannot be given."""
    head = {"model": body.model, "created_at": datetime.now(UTC).isoformat(), "done": False}
    thought = {"thinking": answer.reasoning} if answer.reasoning else {}
    if isinstance(body, OllamaGenerate):
        return head | {"response": answer.text} | thought
    calls = [
        {"id": call.id, "function": {"index": i, "name": call.name, "arguments": arguments}}
        for i, call in enumerate(answer.calls, first_call)
        if (arguments := decoded(call.arguments)) != {"arguments": call.arguments}
    ]
    message = {"role": "assistant", "content": answer.text} | thought
    return head | {"message": message | ({"tool_calls": calls} if calls else {})}


def _nanoseconds(ms: float) -> int:
    return max(1, round(ms * 1e6))  # clients divide by it


def _since(start: float) -> int:
    return _nanoseconds((time.perf_counter() - start) * 1e3)
