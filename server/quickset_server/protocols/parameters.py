"""The fields that the requests of all protocols share."""

import uuid
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from quickset_engine import Sampling

from ..chat.conversation import Json, Settings
from ..http.bodies import Schema
from ..http.errors import ApiError
from ..runtime.service import MAX_CHOICES

MAX_MESSAGES = 10_000
MAX_TOOLS = 512
SAMPLING = {"temperature", "top_p", "top_k", "min_p", "seed"}
SAMPLING |= {"presence_penalty", "frequency_penalty", "repetition_penalty"}

Stop = Annotated[str, Field(min_length=1, max_length=1000)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class JsonSchema(Schema):
    schema_: Json = Field(alias="schema")


class StreamOptions(Schema):
    include_usage: bool = False


class Common(Schema):
    # Parameters that would change the reply, with the values at which they ask for nothing.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "best_of": (1,),
        "repeat_penalty": (1,),
        "typical_p": (1,),
        "grammar": (),
        "min_tokens": (0,),
        "stop_token_ids": ([],),
        "trace": (False,),
    }

    model: str = ""  # any name is served by the loaded model
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Annotated[list[Stop], BeforeValidator(_listed), Field(max_length=64)] = Field([])
    ignore_eos: bool = False
    temperature: Annotated[float | None, Field(ge=0, le=2)] = None
    top_p: float | None = None
    top_k: Annotated[int | None, Field(ge=-1)] = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[TokenId, float], Field(max_length=1024)] = Field({})
    user: str = ""

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in self.unsupported and value not in self.unsupported[name]:
                raise ApiError(400, f"{name} is not supported", param=name, code="unsupported")
        return self

    def _settings(self, prefix: str, defaults: Sampling, **fields: Any) -> Settings:
        given = self.model_dump(include=SAMPLING, exclude_none=True)
        given |= {"top_k": 0} if self.top_k == -1 else {}
        bias = {int(token): value for token, value in self.logit_bias.items()}
        unknown = [name for name in self.model_extra or () if name not in self.unsupported]
        return Settings(
            name=f"{prefix}-{uuid.uuid4().hex}",
            sampling=replace(defaults, logit_bias=bias, **given),
            choices=self.n,
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            note=f" unknown_fields={unknown!r:.200}" if unknown else "",
            **fields,
        )
