"""POST /v1/chat/completions."""

import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import asdict

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from quickset_engine import Request, Update

from ..bodies import read_body
from ..config import Config
from ..errors import ApiError
from ..job import Job
from ..prompts import Prompter
from ..replies import Json, StreamedReply, event, whole_reply
from ..worker import Worker
from .schema import ChatRequest


class ChatCompletions:
    def __init__(self, worker: Worker, prompter: Prompter, config: Config) -> None:
        self._worker = worker
        self._prompter = prompter
        self._config = config

    async def create(self, http: HttpRequest) -> Response:
        arrival = time.perf_counter()
        body = await read_body(http, ChatRequest)
        messages = [message.for_template() for message in body.messages]
        request = Request(
            await run_in_threadpool(self._prompter.chat, messages),
            sampling=body.sampling,
            max_tokens=body.limit,
            stop=body.stop,
            ignore_eos=body.ignore_eos,
            arrival=arrival,
        )
        note = f" unknown_fields={body.unknown_fields!r:.200}" if body.unknown_fields else ""
        job = Job(f"chatcmpl-{uuid.uuid4().hex}", request, note)
        self._worker.submit(job)

        head = {"id": job.name, "created": int(time.time()), "model": self._worker.info.name}
        if body.stream:
            chunks = _chunks(job, head, bool(body.stream_options.include_usage))
            return StreamedReply(job, chunks, self._config)
        return await whole_reply(job, _completion(job, head), http)


async def _chunks(job: Job, head: Json, include_usage: bool) -> AsyncIterator[str]:
    head = head | {"object": "chat.completion.chunk"} | ({"usage": None} if include_usage else {})

    def chunk(delta: Json, finish_reason: str | None = None) -> Json:
        return head | {"choices": [_choice(finish_reason) | {"delta": delta}]}

    yield event(chunk({"role": "assistant", "content": ""}))
    try:
        async for update in job.updates():
            if update.text:
                yield event(chunk({"content": update.text}))
    except ApiError as error:
        yield event(error.openai_body())
    else:
        yield event(chunk({}, update.finish_reason) | _timings(update))
        if include_usage:
            yield event(head | {"choices": []} | _usage(job) | _timings(update))
    yield "[DONE]"


async def _completion(job: Job, head: Json) -> Json:
    updates = [update async for update in job.updates()]
    message = {"role": "assistant", "content": "".join(u.text for u in updates), "refusal": None}
    choice = _choice(updates[-1].finish_reason) | {"message": message}
    body = {"object": "chat.completion", "choices": [choice]}
    return head | body | _usage(job) | _timings(updates[-1])


def _choice(finish_reason: str | None) -> Json:
    return {"index": 0, "logprobs": None, "finish_reason": finish_reason}


def _usage(job: Job) -> Json:
    prompt, completion = len(job.request.prompt), job.completion_tokens
    counts = {"prompt_tokens": prompt, "completion_tokens": completion}
    return {"usage": counts | {"total_tokens": prompt + completion}}


def _timings(update: Update) -> Json:
    return {"timings": {name: round(value, 3) for name, value in asdict(update.timings).items()}}
