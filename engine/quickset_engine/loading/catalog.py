"""Looks things up in catalog.toml: short names, drafters, siblings, sampling presets and sizes."""

import difflib
import platform
import re
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoints import Checkpoint, open_checkpoint
from ..checkpoints.gguf import names
from ..checkpoints.hub import NotFound

_DATA = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())

# The words of a name that tell how weights are stored, and not which weights they are.
STORAGE = re.compile(
    r"(mixed)?\d+(\.\d+)?(bits?|bpw)|(b?f|fp|int|mxfp|nvfp|o?q|gs?)\d+e?|w\da\d+|\d+gb"
    r"|mlx|hf|awq|gptq|dwq|optiq|qat|ud|bits?|mixed|quantized|quantised|dynamic|mtp|gguf|bnb|unsloth"
)
MAKERS = "meta", "nvidia"  # they put their name before the model's, and converters drop it


class Size(NamedTuple):
    """The size of a repository's weights."""

    nbytes: float
    is_measured: bool
    parameters: float


def _size(billions: float, bits: float = 0, bytes: int = 0) -> Size:
    return Size(bytes or billions * 1e9 * bits / 8, bool(bytes), billions * 1e9)


ENTRIES: dict[str, dict[str, Any]] = _DATA["models"]
MODELS: dict[str, str] = {e["short"]: e["repository"] for e in ENTRIES.values() if "short" in e}
SIZES = {name: _size(**size) for name, size in _DATA["sizes"].items()}
FALLBACK: str = _DATA["fallback"]


def default_model(system: str, machine: str) -> str:
    return MODELS["qwen3.5-4b" if (system, machine) == ("darwin", "arm64") else "smollm2-1.7b"]


DEFAULT_MODEL = default_model(sys.platform, platform.machine())


def repository(name: str) -> str:
    """Return the repository that a short name stands for. Any other name stands for itself."""
    return MODELS.get(name.strip().lower(), name)


def find(name: str, config_only: bool = False) -> Checkpoint:
    """Open a checkpoint by any name that a user may give, and suggest one for a near miss."""
    try:
        return open_checkpoint(name if Path(name).exists() else repository(name), config_only)
    except NotFound as error:
        known = {spelling.lower(): spelling for spelling in (*MODELS, *MODELS.values())}
        close = difflib.get_close_matches(name.lower(), known, 1, 0.9 if "/" in name else 0.6)
        if not close or name.lower() in known:
            raise
        raise NotFound(f"{error}. Did you mean {known[close[0]]}?") from error


def drafters_for(model: str) -> list[str]:
    """List the drafters that were published for these very weights, the best first."""
    return list(_entry(model).get("drafters", ()))


def drafter_for(model: str) -> str | None:
    return next(iter(drafters_for(model)), None)


def preset_for(model: str) -> Mapping[str, Any]:
    """Return the sampling that the model's makers recommend, as generation_config.json has it."""
    return dict(_DATA["presets"].get(_entry(model).get("preset"), {}))


def sibling_for(model_type: str, vocab: int | None) -> str | None:
    """Name a small model of the same family. It goes by the config, so fine-tunes get one too."""
    for name, family in _DATA["siblings"].items():
        if model_type in family["types"] and vocab in family["vocab"]:
            return str(name)
    return None


def _entry(model: str) -> dict[str, Any]:
    weights = words_of(repository(model))
    return next((entry for name, entry in ENTRIES.items() if words_of(name) == weights), {})


def words_of(name: str) -> list[str]:
    """Return the words of a name that say which weights the repository or folder holds."""
    name = re.sub(r"(?<=/)([^/:]+):[^:]+$", r"\1", name)  # REPO:QUANT
    name = names.QUANT.sub("", names.stem(name)) if names.is_gguf(name) else name
    path = Path(name).resolve() if Path(name).name in ("", "..") else Path(name)
    if path.parent.name == "snapshots":  # in Hugging Face's cache: models--owner--name/snapshots/x
        path = path.parent.parent
    text = re.sub(r"mixed(_\d)+", "", path.name.split("--")[-1].partition("@")[0].lower())
    words = re.findall(r"[^-_ ]+", re.sub(r"(?<=\d)[-_](?=bit)", "", text))
    return [word for word in words if not (word in MAKERS or STORAGE.fullmatch(word))]
