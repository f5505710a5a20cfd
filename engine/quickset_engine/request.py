"""What goes into the engine and what comes out: plain values, safe to pass between threads."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from .errors import RequestError
from .images import Image, ImageFormat
from .sampling import Sampling
from .sampling.grammar import Grammar
from .sampling.limits import ThoughtBudget
from .sampling.logprobs import MAX_TOP, Logprob
from .sampling.output import FinishReason, Until
from .trace import Trace


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    _: KW_ONLY
    sampling: Sampling = field(default_factory=Sampling)
    choice: int = 0  # requests that differ only in this are independent draws
    max_tokens: int | None = None  # None: until the context is full
    stop: Sequence[str] = ()  # they may spell special tokens, which show no text
    until: Callable[[], Until] | None = None  # makes one reply's test of where else it ends
    ignore_eos: bool = False
    grammar: Grammar | None = None
    prediction: Sequence[int] = ()  # tokens that the reply is expected to resemble
    logprobs: int | None = None  # how many alternatives to list beside each token's logprob
    prompt_logprobs: bool = False  # the prompt's too, which rules out prefix reuse
    markers: Collection[int] = ()  # special tokens that are to show in the text
    continues: bool = False  # the text goes on from the prompt's, so a leading space is kept
    trace: bool = False  # each update is to come with its round's tree
    arrival: float = field(default_factory=time.perf_counter)
    min_tokens: int = 0  # so many come before any end of sequence, stop token or stop string
    stop_tokens: Collection[int] = ()  # more ends of sequence, which `ignore_eos` leaves alone
    thought: ThoughtBudget | None = None
    progress: bool = False  # prefill is to send an update without tokens after each chunk
    scope: str = ""  # requests share prefixes only within one
    opening: int = 0  # so many first tokens are shared between scopes too, if they are equal whole
    disk_tokens: int | None = None  # so many first tokens may be kept on disk; None: all
    images: Sequence[Image] = ()  # in the order of their placeholders; see `ModelInfo.vision`
    adapters: Mapping[str, float] = field(default_factory=dict)  # names in `Options`, and scales

    def __post_init__(self) -> None:
        if not self.prompt:
            raise RequestError("the prompt is empty", "prompt")
        if self.max_tokens is not None and self.max_tokens < 1:
            raise RequestError(f"max_tokens must be 1 or more, not {self.max_tokens}", "max_tokens")
        if not 0 <= self.min_tokens <= (self.max_tokens or self.min_tokens):
            raise RequestError("min_tokens must lie between 0 and max_tokens", "min_tokens")
        if isinstance(self.stop, str) or not all(self.stop):
            raise RequestError("stop must be a list of strings, none of them empty", "stop")
        if not 0 <= (self.logprobs or 0) <= MAX_TOP:
            raise RequestError(f"logprobs must be between 0 and {MAX_TOP}", "logprobs")
        if not all(abs(scale) <= 100 for scale in self.adapters.values()):
            raise RequestError("an adapter's scale must be between -100 and 100", "lora")
        if self.grammar and self.ignore_eos:
            raise RequestError("ignore_eos cannot go with a schema or forced tools", "ignore_eos")


@dataclass(frozen=True)
class ModelInfo:
    """What a front end needs to know about the loaded model."""

    name: str
    drafter: str
    context: int
    capacity: int  # the context, or less if that does not fit the memory
    vocab: int
    kernels: str
    fallbacks: dict[str, str]  # op -> why its kernel is not in use
    sampling: Sampling  # that the model's makers recommend
    vision: ImageFormat | None = None  # if it takes images
    slow_layers: dict[str, str] = field(default_factory=dict)  # kind -> paths: they have no kernel
    without_thinking: Mapping[str, Any] = field(default_factory=dict)  # changes to `sampling`
    same_bits: bool = False  # a row's logits depend on neither the tree nor the batch

    def admit(self, request: Request) -> None:
        """Raise `RequestError` unless the model can serve the request."""
        if len(request.prompt) >= self.capacity:
            limit = "the context of" if self.capacity == self.context else "memory, which holds"
            raise RequestError(
                f"the prompt has {len(request.prompt)} tokens, which leaves no room for a reply"
                f" in {limit} {self.capacity} tokens",
                "prompt",
                "context_length_exceeded",
            )
        if request.images and not self.vision:
            raise RequestError(f"{self.name} takes no images", "messages")
        for name, ids in (
            ("prompt", request.prompt),
            ("prediction", request.prediction),
            ("logit_bias", request.sampling.logit_bias),
            ("stop_token_ids", request.stop_tokens),
        ):
            if ids and not 0 <= min(ids) <= max(ids) < self.vocab:
                raise RequestError(
                    f"{name}: token ids must lie between 0 and {self.vocab - 1}", name
                )


@dataclass
class Timings:
    """Prefill gives the first token. The rounds give all others, and make up `decode_ms`."""

    queue_ms: float = 0.0
    prefill_ms: float = 0.0
    ttft_ms: float = 0.0
    decode_ms: float = 0.0
    draft_ms: float = 0.0
    verify_ms: float = 0.0
    rounds: int = 0
    tokens_per_round: float = 0.0
    mean_rows: float = 0.0

    def add_round(self, rows: int, tokens: int, draft_ms: float, verify_ms: float) -> None:
        self.rounds += 1
        self.draft_ms += draft_ms
        self.verify_ms += verify_ms
        self.tokens_per_round += (tokens - self.tokens_per_round) / self.rounds
        self.mean_rows += (rows - self.mean_rows) / self.rounds


@dataclass(frozen=True)
class Update:
    """What one step added to one reply."""

    tokens: list[int]
    text: str
    rows: int  # of the round's tree; 0 if the update does not come from a round
    timings: Timings  # so far
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0  # of the prompt, that needed no prefill
    pieces: Sequence[str] = ()  # `text`, divided by the token that released it
    logprobs: Sequence[Logprob] = ()  # of `tokens`, on request
    prompt_logprobs: Sequence[Logprob] = ()  # from its second token on; in the first update
    predicted_tokens: int = 0  # of the request's prediction, that the reply has used so far
    error: Exception | None = None
    trace: Trace | None = None  # on request
    stop: str | None = None  # the stop string that ended the reply
    prefilled_tokens: int = 0  # of the prompt, in an update that only reports progress


@dataclass(frozen=True)
class Stats:
    """Sizes are in bytes."""

    memory_limit: int
    weights: int
    cache_limit: int  # what the limit leaves for running sequences and cached prefixes
    running_caches: int  # set aside, which is a little more than is in use
    parked_caches: int  # of cached prefixes
    mlx_active: int
    mlx_cached: int
    mlx_peak: int
    parked: int  # sequences in the prefix cache
    preemptions: int  # since the start
    disk_limit: int = 0  # 0 without a disk cache
    disk_bytes: int = 0  # of all models
    disk_written: int = 0  # since the start, as are the others
    disk_read: int = 0
    disk_tokens: int = 0  # of prompts, that came from there
    disk_errors: int = 0  # files that were damaged or could not be written


def ms_since(start: float) -> float:
    return (time.perf_counter() - start) * 1e3
