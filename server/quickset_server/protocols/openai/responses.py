"""The routes under /v1/responses."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from ...chat.conversation import Chat, Json, Settings, decoded
from ...chat.truncation import truncated
from ...config import Config
from ...http.bodies import read_body, read_query
from ...http.errors import ApiError
from ...http.streaming import json_reply
from ...http.threads import off_loop
from ...runtime.generation import Generation
from ...runtime.service import Service
from ...runtime.services import Services
from ..documents import Documents
from ..parts import Part, PartedReply
from .chat_tools import custom_input
from .responses_listing import Listing
from .responses_schema import ResponseRequest
from .responses_store import FORGOTTEN, ResponseStore
from .responses_tools import BUILT_IN_CALLS, full_name

# For each type of item: how its id begins, what its events are called, and the field they fill.
ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class Responses:
    def __init__(self, services: Services, documents: Documents, config: Config) -> None:
        self._services = services
        self._documents = documents
        self._config = config
        self._store = ResponseStore()

    async def create(self, http: Request) -> Response:
        arrival = time.perf_counter()
        body = await read_body(http, ResponseRequest)
        service = await self._services.language(body.model)
        history = await off_loop(self._store.resolve, body)
        settings = body.settings(service.info.sampling, arrival)
        generation = await service.chat(await self._chat(body, service), settings)
        keep = partial(self._store.add, history=history) if body.store else None
        reply = ResponseReply(generation, body, settings, service.info.name, keep)
        return await reply.send(http, body.stream, self._config)

    async def count_tokens(self, http: Request) -> Json:
        body = await read_body(http, ResponseRequest)
        service = await self._services.language(body.model)
        await off_loop(self._store.resolve, body)
        tokens = await service.prompt(await self._chat(body, service))
        return {"object": "response.input_tokens", "input_tokens": len(tokens)}

    async def retrieve(self, name: str, stream: str = "false") -> Response:
        if stream != "false":
            problem = "a stored response cannot be streamed again"
            raise ApiError(400, problem, param="stream", code="unsupported")
        if not (stored := self._store.get(name)):
            raise ApiError(404, f"the response {name!r:.80} {FORGOTTEN}")
        return Response(stored.response, media_type="application/json")

    async def list_input(self, name: str, http: Request) -> Response:
        listing = read_query(http, Listing)
        if not (history := self._store.history(name)):
            raise ApiError(404, f"the response {name!r:.80} {FORGOTTEN}")
        return await json_reply(await off_loop(listing.page, history))

    async def delete(self, name: str) -> Json:
        if not self._store.remove(name):
            raise ApiError(404, f"the response {name!r:.80} {FORGOTTEN}")
        return {"id": name, "object": "response", "deleted": True}

    async def _chat(self, body: ResponseRequest, service: Service) -> Chat:
        chat = await self._documents.chat(body)
        if body.truncation == "disabled":
            return chat
        return await truncated(chat, service.prompt, service.info.capacity, body.max_output_tokens)


class ResponseReply(PartedReply):
    def __init__(
        self,
        generation: Generation,
        body: ResponseRequest,
        settings: Settings,
        model: str,
        keep: Callable[[Json], None] | None,
    ) -> None:
        super().__init__(generation)
        self._serial = settings.name.partition("_")[2]
        self._keep = keep
        self._numbers = count()
        self._tools = {full_name(space, t.name): (space, t) for space, t in body.members()}
        self._head = body.echo() | {
            "id": settings.name,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "temperature": generation.sampling.temperature,
            "top_p": generation.sampling.top_p,
            "error": None,
        }

    def whole(self) -> Json:
        is_cut = self.finish is not None and self.finish.reason == "length"
        return self._head | {
            "status": _status(not is_cut) if self.finish else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(part) for part in self.parts],
            "usage": self.finish and self._usage(),
        }

    def opening(self) -> Iterator[Json]:
        yield self._event("created", response=self.whole())
        yield self.pulse()

    def pulse(self) -> Json:
        return self._event("in_progress", response=self.whole())

    def start(self, part: Part) -> Iterator[Json]:
        if self._type(part) not in BUILT_IN_CALLS:  # which have no form until they are whole
            yield from self._added(part)

    def _added(self, part: Part) -> Iterator[Json]:
        item = self._item(part) | {"status": "in_progress"}
        empty: Json = {} if part.kind == "call" else {"content": []}
        yield self._event("output_item.added", output_index=part.index, item=item | empty)
        if empty:
            yield self._event("content_part.added", **self._place(part), part=_content(part))

    def delta(self, part: Part, text: str) -> Iterator[Json]:
        # A custom call's input is known once its JSON is whole.
        if self._type(part) not in ("custom_tool_call", *BUILT_IN_CALLS):
            yield self._text_event(part, "delta", delta=text)

    def stop(self, part: Part) -> Iterator[Json]:
        item = self._item(part)
        yield from self._added(part) if item["type"] in BUILT_IN_CALLS else self._done(part, item)
        yield self._event("output_item.done", output_index=part.index, item=item)

    def _done(self, part: Part, item: Json) -> Iterator[Json]:
        field = ITEMS[item["type"]][2]
        if field == "input":
            yield self._text_event(part, "delta", delta=item[field])
        yield self._text_event(part, "done", **{field: item.get(field, part.text)})
        if part.kind != "call":
            yield self._event("content_part.done", **self._place(part), part=_content(part))

    def closing(self) -> Iterator[Json]:
        response = self.whole()
        if self._keep:
            self._keep(response)
        yield self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> Json:
        cause = {"code": error.code or "server_error", "message": str(error)}
        return self._event("failed", response=self.whole() | {"status": "failed", "error": cause})

    def _event(self, name: str, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _text_event(self, part: Part, stage: str, **fields: Any) -> Json:
        fields |= self._place(part) | ({"logprobs": []} if part.kind == "text" else {})
        return self._event(f"{ITEMS[self._type(part)][1]}.{stage}", **fields)

    def _place(self, part: Part) -> Json:
        place = {"item_id": self._id(part), "output_index": part.index}
        return place if part.kind == "call" else place | {"content_index": 0}

    def _id(self, part: Part) -> str:
        return (
            f"{ITEMS.get(self._type(part), ITEMS['function_call'])[0]}_{self._serial}{part.index}"
        )

    def _type(self, part: Part) -> str:
        if part.kind != "call":
            return "message" if part.kind == "text" else "reasoning"
        kind = self._tools[part.name][1].type if part.name in self._tools else "function"
        return "custom_tool_call" if kind == "custom" else f"{kind}_call"

    def _item(self, part: Part) -> Json:
        kind = self._type(part)
        item: Json = {"id": self._id(part), "type": kind, "status": _status(part.is_complete)}
        if kind == "reasoning":
            return item | {"summary": [], "content": [_content(part)]}
        if kind == "message":
            return item | {"role": "assistant", "content": [_content(part)]}
        if kind in BUILT_IN_CALLS:
            return item | _built_in_call(kind, part)
        space, tool = self._tools.get(part.name, ("", part))  # a model may make up a name
        item |= {"call_id": part.call_id, "name": tool.name}
        item |= {"namespace": space} if space else {}
        if kind == "function_call":
            return item | {"arguments": part.text}
        return item | {"input": custom_input(part.text)}

    def _usage(self) -> Json:
        usage = self.generation.usage
        return {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        }


def _status(is_complete: bool) -> str:
    return "completed" if is_complete else "incomplete"


def _built_in_call(kind: str, part: Part) -> Json:
    field, always = BUILT_IN_CALLS[kind]
    call = {
        "call_id": part.call_id,
        field: always | (decoded(part.text) if part.is_complete else {}),
    }
    return call | ({"execution": "client"} if kind == "tool_search_call" else {})


def _content(part: Part) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}
