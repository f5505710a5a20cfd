"""Starts the work for a chat or a completion, whichever protocol asked for it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from quickset_engine.api import LanguageModel, ModelInfo, Request, RequestError, ThoughtBudget

from ..chat.completion import Completion
from ..chat.conversation import Chat, Settings
from ..chat.dialects import ChatProfile, Dialect, dialect_for
from ..chat.images import Attached, Images
from ..chat.opening import opening_of
from ..chat.plain import PlainPrompter
from ..chat.templates import Prompter
from ..http.threads import off_loop
from .generation import ChatTranscript, Generation, PlainTranscript, Transcript
from .names import Offer
from .worker import Worker

MAX_CHOICES = 128  # of one request, over all its prompts
MAX_PROMPT_TOKENS = MAX_CHOICES * 4096  # likewise, unless the context is longer


class Service:
    """Templates, tokenising and grammars can be slow, so they run off the event loop."""

    def __init__(self, worker: Worker, model: LanguageModel, adapter: str = "") -> None:
        """The model's weights need not be loaded."""
        self._worker, self._model, self.offer = worker, model, Offer(model, adapter)
        self._tokenizer, self.vocabulary = model.tokenizer_for(adapter), model.checkpoint.vocabulary
        self._ends = self._tokenizer.eos_token_ids - model.checkpoint.tokenizer.eos_token_ids
        with suppress(RequestError):  # now, because it holds the GIL for up to a second
            if model.state == "loaded":
                self.vocabulary.load()
        self.prompter = Prompter(self._tokenizer, model.info.context)
        self.profile = ChatProfile(self._tokenizer, self.vocabulary)
        self._images = Images(self.info.vision, self.profile.template)
        self.plain = PlainPrompter(self.profile, self.prompter)

    @property
    def info(self) -> ModelInfo:
        return replace(self._model.info, name=self.offer.name)

    async def chat(self, chat: Chat, settings: Settings) -> Generation:
        if chat.prediction and settings.choices > 1:
            raise RequestError("a prediction cannot go with n above 1", "prediction")
        stops = [stop for stop in self._model.checkpoint.stops if stop not in self.profile.added]
        settings = replace(settings, stop=settings.stop or stops)
        chat, images = await off_loop(self._images.take, chat, settings.privacy.scope)
        dialect = await off_loop(dialect_for, self.profile, chat)
        request = await off_loop(self._chat_request, dialect, images, settings)
        eos = {*self._tokenizer.eos_token_ids, *settings.stop_tokens}

        def transcript() -> Transcript:
            if settings.max_tokens == 0:
                return PlainTranscript(echo=False, reads_only=True)
            return ChatTranscript(dialect, settings, eos)

        choices = [(replace(request, choice=i), transcript()) for i in range(settings.choices)]
        return self._start(settings, choices)

    async def prompt(self, chat: Chat) -> list[int]:
        chat, images = await off_loop(self._images.take, chat)
        dialect = await off_loop(dialect_for, self.profile, chat)
        return await off_loop(self.prompter.chat, dialect, images.place)

    async def decode(self, tokens: Sequence[int]) -> str:
        return await off_loop(self.prompter.decode, tokens)

    def tokenize(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        return self.plain.tokenize(text, add_special, parse_special)

    async def complete(self, completion: Completion, settings: Settings) -> Generation:
        if len(completion.prompts) * settings.choices > MAX_CHOICES:
            raise RequestError(f"prompts times n must be at most {MAX_CHOICES}", "n")
        requests = await off_loop(self._plain_requests, completion, settings)
        reads_only = settings.max_tokens == 0
        choices = [
            (replace(request, choice=choice), PlainTranscript(completion.echo, reads_only))
            for request in requests
            for choice in range(settings.choices)
        ]
        return self._start(settings, choices)

    def _chat_request(self, dialect: Dialect, images: Attached, settings: Settings) -> Request:
        prompt = self.prompter.chat(dialect, images.place)
        prediction = self.prompter.encode(dialect.chat.prediction, "prediction")
        if len(prediction) > self.info.context:
            raise RequestError("the prediction is longer than the context", "prediction")
        is_held = dialect.chat.is_enforced or not settings.ignore_eos
        budget = None
        if (thought := dialect.thought) and settings.thought_budget is not None:
            budget = ThoughtBudget(tokens=settings.thought_budget, **thought._asdict())
        if not dialect.thought:
            preset = self.info.without_thinking.items()
            changes = {name: value for name, value in preset if name not in settings.stated}
            settings = replace(settings, sampling=replace(settings.sampling, **changes))
        tags = [stop for stop in settings.stop if dialect.spells_tag(stop)]
        request = self._request(
            prompt,
            replace(settings, stop=[*tags, *dialect.stops]),
            until=(lambda: dialect.new_reader(settings).ends_with) if settings.stop else None,
            grammar=dialect.grammar() if is_held else None,
            continues=dialect.chat.continues,
            prediction=prediction,
            markers=dialect.markers.values(),
            thought=budget,
            images=images.shown,
        )
        return settings.privacy.apply(request, lambda: opening_of(prompt, dialect, self.prompter))

    def _plain_requests(self, completion: Completion, settings: Settings) -> list[Request]:
        grammar = self.plain.grammar(completion)
        prompts, most = [], max(MAX_PROMPT_TOKENS, self.info.context)
        for prompt in completion.prompts:
            prompts.append(self.plain.prompt(prompt, completion))
            if len(prompts) > 1 and sum(map(len, prompts)) > most:
                raise RequestError(f"the prompts have more than {most} tokens together", "prompt")

        def request(prompt: list[int]) -> Request:
            ends = [] if settings.ignore_eos else self.plain.ends(prompt, completion)
            return self._request(
                prompt,
                replace(settings, stop_tokens=[*settings.stop_tokens, *ends]),
                grammar=grammar,
                prompt_logprobs=completion.echo and settings.logprobs is not None,
                continues=True,
                until=completion.until,
            )

        return [settings.privacy.apply(request(prompt), lambda: 0) for prompt in prompts]

    def _request(self, prompt: list[int], settings: Settings, **fields: Any) -> Request:
        request = Request(
            prompt,
            sampling=settings.sampling,
            max_tokens=1 if settings.max_tokens == 0 else settings.max_tokens,
            stop=settings.stop,
            ignore_eos=settings.ignore_eos,
            logprobs=settings.logprobs,
            trace=settings.trace,
            progress=settings.progress,
            arrival=settings.arrival,
            min_tokens=settings.min_tokens,
            stop_tokens=[*settings.stop_tokens, *(() if settings.ignore_eos else self._ends)],
            adapters=self._adapters(settings.lora),
            **fields,
        )
        self.info.admit(request)
        if settings.logprobs is not None or settings.trace or request.thought:
            self.vocabulary.load()
        return request

    def _adapters(self, scales: Mapping[int, float]) -> dict[str, float]:
        """Scales by the adapters' numbers take the place of the adapter that the name chose."""
        names = list(self._model.options.adapters)
        if not scales:
            return {self.offer.adapter: 1.0} if self.offer.adapter else {}
        if (last := max(scales)) >= len(names):
            problem = f"lora: {self._model.name} has no adapter {last}; /lora-adapters lists them"
            raise RequestError(problem, "lora")
        return {names[number]: scale for number, scale in scales.items() if scale}

    def _start(
        self, settings: Settings, choices: Sequence[tuple[Request, Transcript]]
    ) -> Generation:
        if len(self._worker.host.models) > 1 or self.offer.adapter:
            settings = replace(settings, note=f" model={self.offer.name}{settings.note}")
        generation = Generation(self._model.name, settings, choices)
        self._worker.submit(generation.jobs)
        return generation
