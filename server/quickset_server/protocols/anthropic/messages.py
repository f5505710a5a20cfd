"""POST /v1/messages and /v1/messages/count_tokens."""

import time
from collections.abc import Iterator

from starlette.requests import Request
from starlette.responses import Response

from ...chat.conversation import Json, Settings, decoded
from ...config import Config
from ...http.bodies import read_body
from ...http.errors import ApiError
from ...runtime.generation import Generation
from ...runtime.services import Services
from ..documents import Documents
from ..parts import Part, PartedReply
from .schema import CountRequest, MessageRequest

SIGNATURE = "unsigned"  # nothing checks it, but clients may drop a thought that has none
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class Messages:
    def __init__(self, services: Services, documents: Documents, config: Config) -> None:
        self._services = services
        self._documents = documents
        self._config = config

    async def create(self, http: Request) -> Response:
        arrival = time.perf_counter()
        body = await read_body(http, MessageRequest)
        service = await self._services.language(body.model)
        settings = body.settings(service.info.sampling, arrival)
        generation = await service.chat(await self._documents.chat(body), settings)
        reply = MessageReply(generation, settings, service.info.name)
        return await reply.send(http, body.stream, self._config)

    async def count_tokens(self, http: Request) -> Json:
        body = await read_body(http, CountRequest)
        service = await self._services.language(body.model)
        return {"input_tokens": len(await service.prompt(await self._documents.chat(body)))}


class MessageReply(PartedReply):
    def __init__(self, generation: Generation, settings: Settings, model: str) -> None:
        super().__init__(generation)
        self._settings = settings
        self._head = {"id": settings.name, "type": "message", "role": "assistant", "model": model}

    def whole(self) -> Json:
        content = [_block(part) for part in self.parts]
        return self._head | {"content": content, "usage": self._usage()} | self._outcome()

    def opening(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def pulse(self) -> Json:
        return {"type": "ping"}

    def start(self, part: Part) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": part.index, "content_block": _block(part)}

    def delta(self, part: Part, text: str) -> Iterator[Json]:
        yield _delta(part, *DELTAS[part.kind], text)

    def stop(self, part: Part) -> Iterator[Json]:
        if part.kind == "reasoning":
            yield _delta(part, "signature_delta", "signature", SIGNATURE)
        yield {"type": "content_block_stop", "index": part.index}

    def closing(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._outcome(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> Json:
        return error.anthropic_body()

    def _outcome(self) -> Json:
        finish = self.finish
        if finish and finish.stop in self._settings.stop:  # a dialect has stops of its own
            return {"stop_reason": "stop_sequence", "stop_sequence": finish.stop}
        return {"stop_reason": finish and STOP_REASONS[finish.reason], "stop_sequence": None}

    def _usage(self) -> Json:
        """The three counts of input add up to the prompt."""
        usage, prompt = self.generation.usage, self.generation.jobs[0].request.prompt
        return {
            "input_tokens": len(prompt) - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


def _block(part: Part) -> Json:
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": part.text and SIGNATURE}
    if part.kind == "text":
        return {"type": "text", "text": part.text}
    return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": decoded(part.text)}


def _delta(part: Part, kind: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": part.index, "delta": {"type": kind, key: text}}
