"""What surrounds the choices of a reply, for chats and completions alike."""

import time
from collections.abc import AsyncIterator, Awaitable
from dataclasses import asdict

from quickset_engine.api import Logprob, Vocabulary

from ...chat.conversation import Json
from ...http.errors import ApiError
from ...http.streaming import event
from ...runtime.generation import Generation

PROGRESS = "prompt_progress"


class Envelope:
    def __init__(self, name: str, model: str, generation: Generation) -> None:
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self._generation = generation

    async def whole(self, kind: str, choices: Awaitable[list[Json]]) -> Json:
        body = {"object": kind, "choices": await choices}
        return self._head | body | self._usage() | self._timings()

    async def chunks(
        self, kind: str, choices: AsyncIterator[Json], include_usage: bool
    ) -> AsyncIterator[str]:
        head = self._head | {"object": kind} | ({"usage": None} if include_usage else {})
        try:
            async for choice in choices:
                timings = self._timings() if choice["finish_reason"] else {}
                progress = {PROGRESS: choice.pop(PROGRESS)} if PROGRESS in choice else {}
                yield event(head | {"choices": [choice]} | progress | timings)
        except ApiError as error:
            yield event(error.openai_body())
        else:
            if include_usage:
                yield event(head | {"choices": []} | self._usage() | self._timings())
        yield "[DONE]"

    def _usage(self) -> Json:
        usage = self._generation.usage
        counts = {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {
                "reasoning_tokens": usage.reasoning,
                "accepted_prediction_tokens": usage.prediction_accepted,
                "rejected_prediction_tokens": usage.prediction_rejected,
            },
        }
        return {"usage": counts}

    def _timings(self) -> Json:
        timings = asdict(self._generation.timings)
        return {"timings": {name: round(value, 3) for name, value in timings.items()}}


def choice(
    index: int, logprobs: Json | None = None, finish: str | None = None, **body: object
) -> Json:
    return {"index": index, **body, "logprobs": logprobs, "finish_reason": finish}


def logprob_entry(vocabulary: Vocabulary, entry: Logprob) -> Json:
    def describe(token: int, logprob: float) -> Json:
        data = vocabulary.bytes_of(token)
        return {"token": token_text(data), "logprob": logprob, "bytes": list(data)}

    best = [describe(*alternative) for alternative in entry.top]
    return describe(entry.token, entry.logprob) | {"top_logprobs": best}


def token_text(data: bytes) -> str:
    """A token that is only part of a character is named by its bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
