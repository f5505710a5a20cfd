"""The fields that the requests of all protocols share."""

import uuid
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from quickset_engine.api import Sampling

from ..chat.conversation import Json, Settings
from ..http.bodies import Schema
from ..http.errors import ApiError
from ..runtime.service import MAX_CHOICES
from .hosted import without_hosted
from .privacy import Private

MAX_MESSAGES = 10_000
MAX_TOOLS = 512
SAMPLING = {"temperature", "top_p", "top_k", "min_p", "seed"}
SAMPLING |= {"presence_penalty", "frequency_penalty", "repetition_penalty"}
BLANKS = "reasoning_effort", "tool_choice", "response_format"  # which forms send empty, if unset

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


def _stops(value: Any) -> Any:
    """A client sends an empty string where its field for stops was left blank."""
    listed = [value] if isinstance(value, str) else value
    return [stop for stop in listed if stop not in ("", None)] if type(listed) is list else value


def whole(value: Any) -> Any:
    """Many languages have one type of number, and write 5 as 5.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _unset(value: Any) -> Any:
    """In llama.cpp and vLLM, -1 asks for no limit and for no seed."""
    return None if value == -1 else whole(value)


def _biases(value: Any) -> Any:
    """llama.cpp also takes a list of pairs, and false for a ban."""
    if isinstance(value, list) and all(isinstance(p, list) and len(p) == 2 for p in value):
        value = {str(token): bias for token, bias in value}
    if not isinstance(value, dict):
        return value
    return {token: -100 if bias is False else bias for token, bias in value.items()}


Stops = Annotated[
    list[Annotated[str, Field(max_length=1000)]], Field(max_length=64), BeforeValidator(_stops)
]
MaxTokens = Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(_unset)]
TokenCount = Annotated[Annotated[int, Field(ge=0)] | None, BeforeValidator(_unset)]


class JsonSchema(Schema):
    schema_: Json = Field(alias="schema")
    description: str = ""
    strict: bool = False


class Thinking(Schema):
    type: str = "enabled"  # every kind but "disabled" lets the model think
    budget_tokens: TokenCount = None


class StreamOptions(Schema):
    include_usage: bool = False


class Lora(Schema):
    id: Annotated[int, Field(ge=0)]
    scale: float = 1.0


class Parameters(Schema):
    """A body whose parameters are honoured or refused."""

    # Those that would change the reply, with the values at which they ask for nothing.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in self.unsupported and value not in self.unsupported[name]:
                raise ApiError(400, f"{name} is not supported", param=name, code="unsupported")
        return self


class Common(Parameters, Private):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        **dict.fromkeys(["best_of", "num_beams"], (1,)),
        **dict.fromkeys(["grammar", "guided_grammar", "guided_regex"], ("",)),
        **dict.fromkeys(["json_schema", "guided_json", "guided_choice", "structured_outputs"], ()),
        **dict.fromkeys(["allowed_token_ids", "truncate_prompt_tokens", "prompt_logprobs"], ()),
        **dict.fromkeys(["thread", "moderation", "compaction", "prompt_embeds"], ()),
        **dict.fromkeys(["trace", "use_beam_search", "include_stop_str_in_output"], (False,)),
        **dict.fromkeys(["bad_words", "banned_strings", "logits_processors"], ([],)),
        **dict.fromkeys(["chat_template", "adapters", "format"], ("",)),
        "mm_processor_kwargs": ({},),
        # Samplers
        "top_n_sigma": (0, -1),
        **dict.fromkeys(["typical_p", "tfs_z", "tfs", "length_penalty", "do_sample"], (1,)),
        **dict.fromkeys(["mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability"], (0,)),
        **dict.fromkeys(["dynatemp_range", "top_a", "no_repeat_ngram_size"], (0,)),
        # What one protocol takes, and the model would never see in another
        **dict.fromkeys(["system", "system_prompt", "instructions"], ("",)),
        **dict.fromkeys(["documents", "images", "tools", "functions"], ([],)),
        **dict.fromkeys(["logprobs", "top_logprobs", "n_probs"], (0,)),
        "response_format": ({"type": "text"},),
        "previous_response_id": ("",),
    }
    # What other servers call our parameters. A body that has a field of that name keeps it.
    spellings: ClassVar[dict[str, str]] = {
        "repeat_penalty": "repetition_penalty",
        "repetition_context_size": "repeat_last_n",
        "random_seed": "seed",
        **dict.fromkeys(["n_predict", "num_predict", "max_new_tokens"], "max_tokens"),
        **dict.fromkeys(["max_completion_tokens", "max_output_tokens"], "max_tokens"),
        **dict.fromkeys(
            ["thinking_budget", "thinking_token_budget", "reasoning_budget_tokens"],
            "thinking_budget_tokens",
        ),
    }

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Stops = Field([], validation_alias=AliasChoices("stop", "stop_sequences"))
    return_progress: bool = False
    ignore_eos: bool = False
    temperature: Annotated[float | None, Field(ge=0, le=2)] = None
    top_p: float | None = None
    top_k: Annotated[int | None, Field(ge=-1)] = None
    min_p: float | None = None
    seed: Annotated[int | None, BeforeValidator(_unset)] = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_last_n: TokenCount = None
    logit_bias: Annotated[
        dict[TokenId, float], Field(max_length=1024), BeforeValidator(_biases)
    ] = Field({})
    min_tokens: Annotated[int, Field(ge=0)] = 0
    stop_token_ids: Annotated[list[int], Field(max_length=1024)] = Field([])
    thinking_budget_tokens: TokenCount = None
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    think: bool | Effort | None = None
    lora: Annotated[list[Lora], Field(max_length=1024)] = Field([])
    chat_template_kwargs: Json = Field({})

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, fields: Json) -> Json:
        """Ollama nests its parameters in `options`. Some clients send `extra_body` as a field."""
        given: Json = {}
        for level in fields.get("options"), fields.get("extra_body"), fields:
            if isinstance(level, dict):
                given |= {name: whole(value) for name, value in level.items() if value is not None}
        given = {name: v for name, v in given.items() if not (name in BLANKS and v in ("", {}))}
        others = [name for name in cls.spellings if name in given and name not in cls.model_fields]
        respelled = {cls.spellings[name]: given.pop(name) for name in others}
        return without_hosted(respelled | given)

    def _effort(self, own: str | None) -> str | None:
        """Join the effort in a protocol's own terms with other servers' switches. Off wins."""
        switches = self.enable_thinking, self.think
        if False in switches:
            return "none"
        level = self.think if isinstance(self.think, str) else self.reasoning_effort
        return own or level or ("medium" if True in switches else None)

    def _settings(
        self, prefix: str, defaults: Sampling, budget: int | None = None, **fields: Any
    ) -> Settings:
        given = self.model_dump(include=SAMPLING, exclude_none=True)
        given |= {"top_k": 0} if self.top_k == -1 else {}
        bias = {int(token): value for token, value in self.logit_bias.items()}
        unknown = [name for name in self.model_extra or () if name not in self.unsupported]
        return Settings(
            name=f"{prefix}{uuid.uuid4().hex}",
            sampling=replace(
                defaults, logit_bias=bias, repetition_window=self.repeat_last_n, **given
            ),
            stated=given.keys(),
            choices=self.n,
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            progress=self.return_progress and self.stream,
            min_tokens=self.min_tokens,
            stop_tokens=self.stop_token_ids,
            thought_budget=self.thinking_budget_tokens if budget is None else budget,
            note=f" unknown_fields={unknown!r:.200}" if unknown else "",
            lora={adapter.id: adapter.scale for adapter in self.lora},
            privacy=self.privacy(),
            **fields,
        )
