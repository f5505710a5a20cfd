"""What the `model` of a request means: one served model, whichever is the default, or none."""

import difflib
import re
import shlex
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from quickset_engine.api import Host, LanguageModel, ServedModel, catalog

from ..http.errors import ApiError

Model = ServedModel[Any]

MAX_NAME = 300  # characters that are compared or quoted
MAX_LISTED = 20
# What routers such as litellm put before a name, to say whose protocol to speak.
PROVIDER = re.compile(
    r"(quickset|local|openai([-_](like|compatible))?|custom_openai|text-completion-openai|anthropic"
    r"|azure|google|gemini|models|x-?ai|cohere|voyage|openrouter|litellm_proxy|ollama(_chat)?"
    r"|(hosted_)?vllm|lm_?studio|huggingface(\.co)?|hf\.co)[/:]"
)
# Words that people and clients write where a name is required and any model will do.
PLACEHOLDERS = {"", "any", "anything", "auto", "default", "dummy", "ignored", "llm", "local"}
PLACEHOLDERS |= {"model", "my", "name", "none", "placeholder", "quickset", "test", "unused", "x"}
# Models that only their makers run. A client that names one has been pointed here with its own
# default. gpt-oss, gpt2, grok-1 and the like have open weights, so their names mean them.
HOSTED = re.compile(
    r"(gpt-[3-9](?!all)|chatgpt|o[1-9]($|-)|codex|computer-use|(text-)?(davinci|babbage)"
    r"|(\w+\.)?(anthropic\.)?claude|(opus|opusplan|sonnet|haiku)($|\[|-\d)|gemini|grok-([3-9]|code)"
    r"|text-embedding-(ada|\d)|embed-(english|multilingual|v\d)|rerank-(english|multilingual|v?\d)"
    r"|voyage-)[^/]*"
)
REPOSITORY = re.compile(r"(hf\.co/)?\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?(:[\w.-]+)?", re.ASCII)


class Offer(NamedTuple):
    """What a name stands for: a model, perhaps with one of its adapters."""

    model: Model
    adapter: str = ""

    @property
    def name(self) -> str:
        return self.adapter or self.model.name

    @property
    def is_loaded(self) -> bool:
        if self.adapter and isinstance(self.model, LanguageModel):
            return self.adapter in self.model.loaded_adapters
        return self.model.state == "loaded"


def default_of(model: Model) -> Offer:
    return Offer(model, model.default_adapter if isinstance(model, LanguageModel) else "")


def offers(host: Host) -> list[Offer]:
    """List all that has a name, the default first."""
    models = host.models.values()
    every = [Offer(m, adapter) for m in models for adapter in ("", *m.options.adapters)]
    return [*dict.fromkeys([default_of(host.default), *every])]


def exactly(host: Host, name: str) -> Offer | None:
    adapted = {offer.adapter.lower(): offer for offer in offers(host) if offer.adapter}
    sources = {
        offer.model.options.adapters[offer.adapter].lower(): offer for offer in adapted.values()
    }
    for spelling in _spellings(name):
        if offer := adapted.get(spelling) or sources.get(spelling):
            return offer
        if model := host.find(spelling):
            return Offer(model)
    return None


def named(host: Host, name: str) -> Offer | None:
    """Find the model with this name. None means that the name leaves the choice to the server.

    Any other name gets a 404. It is only ever compared with the names of the served models.
    """
    if offer := exactly(host, name):
        return offer
    spellings = _spellings(name)
    bare = spellings[-1][:MAX_NAME]
    if set(re.split(r"[-_ ]", bare)) <= PLACEHOLDERS:
        return None
    models = list(host.models.values())
    if HOSTED.fullmatch(bare) and not _nearest(bare, models, 0.9):
        return None
    problem = _not_served(name.strip()[:MAX_NAME], _nearest(bare, models, 0.75), offers(host))
    raise ApiError(404, problem, param="model", code="model_not_found")


def _spellings(name: str) -> list[str]:
    """List the name, and what is left as Ollama's tag and each router's prefix come off."""
    spellings = [name.strip().lower()]
    spellings.append(bare := spellings[0].removesuffix(":latest"))
    while (provider := PROVIDER.match(bare)) and len(spellings) < 5:
        spellings.append(bare := bare[provider.end() :])
    return [*spellings, short_name(bare) or bare.replace(":", "-")]


def short_name(name: str) -> str | None:
    """Return the short name that Ollama's spelling means, as llama3.1:8b does llama-3.1-8b."""
    bare = re.sub("[-:]", "", name.lower().removesuffix(":latest"))
    return next((short for short in catalog.MODELS if short.replace("-", "") == bare), None)


def _nearest(name: str, models: Sequence[Model], cutoff: float) -> Model | None:
    short = {repository: short for short, repository in catalog.MODELS.items()}
    known = {
        spelling.lower(): model
        for model in reversed(models)
        for alias in model.aliases
        for spelling in (PurePath(alias).name, short.get(alias, ""))
    }
    close = difflib.get_close_matches(name.rpartition("/")[2], known, 1, cutoff)
    return known[close[0]] if close else None


def _not_served(name: str, nearest: Model | None, served: Sequence[Offer]) -> str:
    listed = ", ".join(offer.name for offer in served[:MAX_LISTED])
    more = ", and more in /v1/models" if len(served) > MAX_LISTED else ""
    guess = f" Did you mean {nearest.name}?" if nearest else ""
    source = short_name(name) or name
    if REPOSITORY.fullmatch(catalog.repository(source)):
        cure = f"`quickset pull {shlex.quote(source)}` adds it"
    elif ":" in name:
        cure = "`quickset serve --offer all` adds the models that Ollama has downloaded"
    else:
        cure = "'any' means the default"
    return f"the model {name!r} is not served here.{guess} This server has {listed}{more}. {cure}"
