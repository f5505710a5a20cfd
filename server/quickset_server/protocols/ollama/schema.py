"""The bodies of Ollama's requests. Those for a reply are OpenAI's chats with other defaults."""

import math
import re
import zlib
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator
from pydantic_core import from_json, to_json

from quickset_engine.api import RequestError

from ...chat.completion import Completion
from ...chat.conversation import Json
from ...http.bodies import Schema
from ...http.limits import MAX_TEXT_BYTES
from ..openai.chat_messages import Message
from ..openai.chat_schema import ChatRequest
from ..openai.embeddings import MAX_INPUTS, EmbeddingRequest
from ..parameters import MAX_MESSAGES

UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
SPAN = r"(\d+\.?\d*|\.\d+)(ns|us|µs|ms|s|m|h)"
CONTEXT_FORMAT = 1


def _seconds(value: Any) -> Any:
    """Read a number of seconds, or one of Go's durations, such as 1h30m."""
    if not isinstance(value, str):
        return value
    if len(value) < 100 and re.fullmatch(rf"[-+]?({SPAN})+", value):
        total = sum(float(count) * UNITS[unit] for count, unit in re.findall(SPAN, value))
        return -total if value[0] == "-" else total
    if re.fullmatch(r"-?\d{1,15}", value):
        return float(value)
    raise ValueError("must be a number of seconds, or a duration such as 5m")


class KeptAlive(Schema):
    keep_alive: Annotated[float | None, BeforeValidator(_seconds)] = None

    @property
    def keep_alive_s(self) -> float | None:
        return math.inf if (self.keep_alive or 0) < 0 else self.keep_alive


class OllamaMessage(Message):
    name: str = Field("", validation_alias=AliasChoices("tool_name", "name"))

    @model_validator(mode="before")
    @classmethod
    def _fill(cls, fields: Any) -> Any:
        """Its clients leave out an empty text."""
        if not (isinstance(fields, dict) and isinstance(role := fields.get("role"), str)):
            return fields
        return fields | {"role": role.lower(), "content": fields.get("content") or ""}


class OllamaChat(ChatRequest, KeptAlive):
    unsupported = ChatRequest.unsupported | {"template": ("",), "_debug_render_only": (False,)}

    messages: Annotated[list[OllamaMessage], Field(max_length=MAX_MESSAGES)] = Field([])  # type: ignore[assignment]
    stream: bool = True
    n: Literal[1] = 1
    trace: Literal[False] = False
    format: Literal["", "json"] | Json = ""
    truncate: bool = True  # the oldest messages give way when the context is full
    options: Json = Field({})

    @model_validator(mode="before")
    @classmethod
    def _until_full(cls, fields: Json) -> Json:
        """A `num_predict` of -2 means until the context is full, as no limit does here."""
        options = fields.get("options")
        if isinstance(options, dict) and options.get("num_predict") == -2:
            fields = fields | {"options": options | {"num_predict": -1}}
        return fields | {"max_tokens": -1} if fields.get("max_tokens") == -2 else fields

    @property
    def is_empty(self) -> bool:
        """Whether it only loads the model, or unloads it."""
        return not self.messages

    def demand(self) -> Json:
        if not self.format:
            return super().demand()
        if super().demand():
            raise RequestError("format cannot go with another schema or grammar", "format")
        return {"schema": {"type": "object"} if self.format == "json" else self.format}


class OllamaGenerate(OllamaChat):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: list[str] = Field([])
    raw: bool = False
    context: list[int] = Field([])

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def completion(self) -> Completion | None:
        """Return the plain text to go on from, unless the prompt is a chat's message."""
        if not (self.raw or self.suffix):
            return None
        for name in "system", "images", "context", "tools":
            if getattr(self, name):
                raise RequestError(f"{name} cannot go with raw or a suffix", name)
        return Completion(prompts=[self.prompt], suffix=self.suffix or None, **self.demand())

    def as_chat(self) -> "OllamaGenerate":
        turns = _turns_of(self.context)
        if self.system:
            turns = [("system", self.system), *(turn for turn in turns if turn[0] != "system")]
        earlier = [{"role": role, "content": text} for role, text in turns]
        asked = {"role": "user", "content": self.prompt, "images": self.images}
        messages = [*map(OllamaMessage.model_validate, [*earlier, asked])]
        return self.model_copy(update={"messages": messages})

    def context_after(self, reply: str) -> list[int]:
        """Encode the conversation so far. It is text and not tokens, so it suits any template."""
        turns = [*((turn.role, turn.content) for turn in self.messages), ("assistant", reply)]
        return [CONTEXT_FORMAT, *zlib.compress(to_json(turns))]


def _turns_of(context: list[int]) -> list[tuple[Any, str]]:
    try:
        if context[:1] not in ([], [CONTEXT_FORMAT]):
            raise ValueError
        text = zlib.decompressobj().decompress(bytes(context[1:]), MAX_TEXT_BYTES)
        turns = [(role, str(said)) for role, said in from_json(text)] if context else []
        if len(turns) > MAX_MESSAGES or {r for r, _ in turns} - {"system", "user", "assistant"}:
            raise ValueError
    except (TypeError, ValueError, zlib.error):
        raise RequestError("context is not one that this server has given", "context") from None
    return turns


def _texts(value: Any) -> Any:
    return ([value] if value else []) if isinstance(value, str) else value


class OllamaEmbed(EmbeddingRequest, KeptAlive):
    input: Annotated[list[str], Field(max_length=MAX_INPUTS), BeforeValidator(_texts)] = Field([])  # type: ignore[assignment]
    truncate: bool = True


class OllamaEmbeddings(OllamaEmbed):
    """The older route, whose one vector is not normalised."""

    input: Annotated[list[str], Field(max_length=1), BeforeValidator(_texts)] = Field(
        [], validation_alias="prompt"
    )
    normalize: bool = False


class Named(Schema):
    model: str = Field("", max_length=300)
    name: str = Field("", max_length=300)  # as older clients have it
    stream: bool = True

    @property
    def wanted(self) -> str:
        if not (name := (self.model or self.name).strip()):
            raise RequestError("model is required", "model")
        return name
