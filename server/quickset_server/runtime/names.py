"""What the `model` of a request means: one served model, whichever is the default, or none."""

import difflib
import re
import shlex
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from quickset_engine.api import Host, ServedModel, catalog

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
REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def named(host: Host, name: str) -> Model | None:
    """Find the model with this name. None means that the name leaves the choice to the server.

    Any other name gets a 404. It is only ever compared with the names of the served models.
    """
    spellings = _spellings(name)
    if model := next(filter(None, map(host.find, spellings)), None):
        return model
    bare = spellings[-1][:MAX_NAME]
    if set(re.split(r"[-_ ]", bare)) <= PLACEHOLDERS:
        return None
    models = list(host.models.values())
    if HOSTED.fullmatch(bare) and not _nearest(bare, models, 0.9):
        return None
    problem = _not_served(name.strip()[:MAX_NAME], _nearest(bare, models, 0.75), models)
    raise ApiError(404, problem, param="model", code="model_not_found")


def _spellings(name: str) -> list[str]:
    """List the name, and what is left as Ollama's tag and each router's prefix come off."""
    spellings = [name.strip().lower()]
    spellings.append(bare := spellings[0].removesuffix(":latest"))
    while (provider := PROVIDER.match(bare)) and len(spellings) < 5:
        spellings.append(bare := bare[provider.end() :])
    return [*spellings, bare.replace(":", "-")]  # Ollama writes smollm2:135m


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


def _not_served(name: str, nearest: Model | None, models: Sequence[Model]) -> str:
    listed = ", ".join(model.name for model in models[:MAX_LISTED])
    more = ", and more in /v1/models" if len(models) > MAX_LISTED else ""
    guess = f" Did you mean {nearest.name}?" if nearest else ""
    is_source = REPOSITORY.fullmatch(catalog.repository(name))
    source = shlex.quote(name) if is_source else "REPOSITORY_OR_FOLDER"
    return (
        f"the model {name!r} is not served here.{guess} This server has {listed}{more}."
        f" Ask for 'any' to get the default, or start `quickset serve` with `--offer {source}`"
    )
