"""The fields that the requests of all protocols share."""

import uuid
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from quickset_engine.api import Sampling

from ..chat.conversation import Json, Settings
from ..http.bodies import Schema
from ..http.errors import ApiError
from ..runtime.service import MAX_CHOICES
from .privacy import Private

MAX_MESSAGES = 10_000
MAX_TOOLS = 512
SAMPLING = {"temperature", "top_p", "top_k", "min_p", "seed"}
SAMPLING |= {"presence_penalty", "frequency_penalty", "repetition_penalty"}

Stop = Annotated[str, Field(min_length=1, max_length=1000)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def whole(value: Any) -> Any:
    """Many languages have one type of number, and write 5 as 5.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _unlimited(value: Any) -> Any:
    return None if value == -1 else whole(value)


def _biases(value: Any) -> Any:
    """llama.cpp also takes a list of pairs, and false for a ban."""
    if isinstance(value, list) and all(isinstance(p, list) and len(p) == 2 for p in value):
        value = {str(token): bias for token, bias in value}
    if not isinstance(value, dict):
        return value
    return {token: -100 if bias is False else bias for token, bias in value.items()}


MaxTokens = Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(_unlimited)]
TokenCount = Annotated[Annotated[int, Field(ge=0)] | None, BeforeValidator(_unlimited)]


class JsonSchema(Schema):
    schema_: Json = Field(alias="schema")
    strict: bool = False


class Thinking(Schema):
    type: str = "enabled"  # every kind but "disabled" lets the model think
    budget_tokens: TokenCount = None


class StreamOptions(Schema):
    include_usage: bool = False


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
        "best_of": (1,),
        **dict.fromkeys(["grammar", "guided_grammar", "guided_regex"], ("",)),
        **dict.fromkeys(["json_schema", "guided_json", "guided_choice", "structured_outputs"], ()),
        "allowed_token_ids": (),
        "truncate_prompt_tokens": (),
        "top_n_sigma": (0, -1),
        **dict.fromkeys(["typical_p", "tfs_z"], (1,)),
        **dict.fromkeys(["mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"], (0,)),
        **dict.fromkeys(["trace", "use_beam_search", "include_stop_str_in_output"], (False,)),
        **dict.fromkeys(["bad_words", "lora"], ([],)),
    }
    # What other servers call our parameters.
    spellings: ClassVar[dict[str, str]] = {
        "repeat_penalty": "repetition_penalty",
        "thinking_token_budget": "thinking_budget_tokens",
        "reasoning_budget_tokens": "thinking_budget_tokens",
    }

    model: str = ""  # any name is served by the loaded model
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Annotated[list[Stop], BeforeValidator(_listed), Field(max_length=64)] = Field([])
    return_progress: bool = False
    ignore_eos: bool = False
    temperature: Annotated[float | None, Field(ge=0, le=2)] = None
    top_p: float | None = None
    top_k: Annotated[int | None, Field(ge=-1)] = None
    min_p: float | None = None
    seed: int | None = None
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
    chat_template_kwargs: Json = Field({})

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, fields: Json) -> Json:
        given = {name: whole(value) for name, value in fields.items() if value is not None}
        ours = {name: value for name, value in given.items() if name not in cls.spellings}
        return {own: given[other] for other, own in cls.spellings.items() if other in given} | ours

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
            choices=self.n,
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            progress=self.return_progress and self.stream,
            min_tokens=self.min_tokens,
            stop_tokens=self.stop_token_ids,
            thought_budget=self.thinking_budget_tokens if budget is None else budget,
            note=f" unknown_fields={unknown!r:.200}" if unknown else "",
            privacy=self.privacy(),
            **fields,
        )
