"""Starts the work for a chat or a completion, whichever protocol asked for it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from starlette.concurrency import run_in_threadpool

from quickset_engine import Request, RequestError

from ..chat.conversation import Chat, Settings
from ..chat.dialects import Dialect, Reader, Traits, dialect_for
from ..chat.templates import Prompter
from .generation import ChatTranscript, Generation, PlainTranscript, Transcript
from .worker import Worker

MAX_CHOICES = 128  # of one request, over all its prompts

Prompt = str | list[int]


class Service:
    """Templates, tokenising and grammars can be slow, so they run off the event loop."""

    def __init__(self, worker: Worker) -> None:
        self.info = worker.info
        self.vocabulary = worker.vocabulary
        self.prompter = Prompter(worker.tokenizer, worker.info.context)
        self._worker = worker
        self._traits = Traits(worker.tokenizer, worker.vocabulary)

    async def chat(self, chat: Chat, settings: Settings) -> Generation:
        if chat.prediction and settings.choices > 1:
            raise RequestError("a prediction cannot go with n above 1", "prediction")
        dialect = dialect_for(self._traits, chat)
        request = await run_in_threadpool(self._chat_request, dialect, settings)
        eos = self._worker.tokenizer.eos_token_ids
        choices = [
            (replace(request, choice=choice), ChatTranscript(Reader(dialect.parse), eos))
            for choice in range(settings.choices)
        ]
        return self._start(settings, choices)

    async def count(self, chat: Chat) -> int:
        """The tokens of a chat's prompt."""
        return len(await run_in_threadpool(self.prompter.chat, dialect_for(self._traits, chat)))

    async def complete(
        self, prompts: Sequence[Prompt], settings: Settings, echo: bool
    ) -> Generation:
        if len(prompts) * settings.choices > MAX_CHOICES:
            raise RequestError(f"prompts times n must be at most {MAX_CHOICES}", "n")
        requests = await run_in_threadpool(
            lambda: [self._plain_request(prompt, settings, echo) for prompt in prompts]
        )
        choices = [
            (replace(request, choice=choice), PlainTranscript(echo, settings.max_tokens == 0))
            for request in requests
            for choice in range(settings.choices)
        ]
        return self._start(settings, choices)

    def _chat_request(self, dialect: Dialect, settings: Settings) -> Request:
        prompt = self.prompter.chat(dialect)
        prediction = self.prompter.encode(dialect.chat.prediction, "prediction")
        if len(prediction) > self.info.context:
            raise RequestError("the prediction is longer than the context", "prediction")
        return self._request(
            prompt,
            replace(settings, stop=[*settings.stop, *dialect.stops]),
            grammar=dialect.grammar(),
            prediction=prediction,
            markers=dialect.markers.values(),
        )

    def _plain_request(self, prompt: Prompt, settings: Settings, echo: bool) -> Request:
        if isinstance(prompt, str):
            prompt = self.prompter.encode(prompt, "prompt", add_special=True)
        scored = echo and settings.logprobs is not None
        return self._request(prompt, settings, prompt_logprobs=scored, continues=True)

    def _request(self, prompt: list[int], settings: Settings, **fields: Any) -> Request:
        request = Request(
            prompt,
            sampling=settings.sampling,
            max_tokens=1 if settings.max_tokens == 0 else settings.max_tokens,
            stop=settings.stop,
            ignore_eos=settings.ignore_eos,
            logprobs=settings.logprobs,
            trace=settings.trace,
            arrival=settings.arrival,
            **fields,
        )
        self.info.admit(request)
        if settings.logprobs is not None or settings.trace:
            self.vocabulary.load()
        return request

    def _start(
        self, settings: Settings, choices: Sequence[tuple[Request, Transcript]]
    ) -> Generation:
        generation = Generation(settings, choices)
        self._worker.submit(generation.jobs)
        return generation
