"""The body of a chat completion request."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from quickset_engine import Sampling

from ..bodies import Schema
from ..errors import ApiError

# Parameters that would change the reply, with the values at which they ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "repeat_penalty": (1,),
    "typical_p": (1,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "response_format": ({"type": "text"},),
    "grammar": (),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "reasoning_effort": (),
    "verbosity": ("medium",),
    "chat_template_kwargs": ({},),
    "prediction": (),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "store": (False,),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "echo": (False,),
}


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if not (isinstance(part, dict) and part.get("type") == "text"):
            raise ValueError("only parts of type text are supported, not images, audio or files")
        if not isinstance(part.get("text"), str):
            raise ValueError("a text part needs a string in `text`")
    return "\n".join(part["text"] for part in content)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_join_parts)]
    name: str | None = None
    tool_calls: Annotated[list[Any], Field(max_length=0)] | None = None

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content} | ({"name": self.name} if self.name else {})


class StreamOptions(Schema):
    include_usage: bool | None = None


Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class ChatRequest(Schema):
    messages: Annotated[list[Message], Field(min_length=1, max_length=10_000)]
    model: str = ""  # any name is served by the loaded model
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    max_tokens: Annotated[int | None, Field(ge=1)] = None
    max_completion_tokens: Annotated[int | None, Field(ge=1)] = None
    stop: Annotated[list[Stop], BeforeValidator(_listed), Field(max_length=64)] = Field([])
    ignore_eos: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: float = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: float = 0.0
    seed: int | None = None
    user: str = ""

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> "ChatRequest":
        for name, value in (self.model_extra or {}).items():
            if name in UNSUPPORTED and value not in UNSUPPORTED[name]:
                raise ApiError(400, f"{name} is not supported", param=name, code="unsupported")
        return self

    @property
    def unknown_fields(self) -> list[str]:
        return [name for name in self.model_extra or () if name not in UNSUPPORTED]

    @property
    def limit(self) -> int | None:
        return min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None)

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_k=max(self.top_k, 0),
            top_p=self.top_p,
            min_p=self.min_p,
            seed=self.seed,
        )
