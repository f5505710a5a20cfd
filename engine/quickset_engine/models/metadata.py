"""Facts that a checkpoint may state in several places, all of which count."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

Config = dict[str, Any]

CONTEXT_KEYS = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length"
DEFAULT_CONTEXT = 32768  # for configs that state none


def eos_tokens(folder: Path) -> list[int]:
    """Those of both config files. The tokenizer adds its own."""
    tokens: set[int] = set()
    for name in "config.json", "generation_config.json":
        with suppress(FileNotFoundError, ValueError):
            config = json.loads((folder / name).read_bytes())
            for source in config, config.get("text_config") or {}:
                stated = source.get("eos_token_id")
                tokens.update([stated] if isinstance(stated, int) else stated or ())
    return sorted(token for token in tokens if token >= 0)


def context(config: Config) -> int:
    """Model cards have users add YaRN to a config, and leave its stated length as it was."""
    text = config | (config.get("text_config") or {})
    stated = next(filter(None, map(text.get, CONTEXT_KEYS)), DEFAULT_CONTEXT)
    for rope in text.get("rope_scaling") or {}, text.get("rope_parameters") or {}:
        if _kind(rope) == "yarn":
            original = rope.get("original_max_position_embeddings") or stated
            return int(max(stated, original * (rope.get("factor") or 1)))
    return int(stated)


def rope_settings(config: Config) -> Config:
    """Transformers 5 saves `rope_parameters`, and many of mlx-lm's models read the older keys."""
    rope, settings = config.get("rope_parameters") or {}, {}
    if "rope_theta" in rope and "rope_theta" not in config:
        settings["rope_theta"] = rope["rope_theta"]
    scaling = config.get("rope_scaling") or rope
    if _kind(scaling) == "yarn" and CONTEXT_KEYS[0] in config:
        scaling = {"original_max_position_embeddings": config[CONTEXT_KEYS[0]]} | scaling
    if _kind(scaling) != "default":
        settings["rope_scaling"] = scaling
    return settings


def _kind(rope: Config) -> str:
    return str(rope.get("rope_type") or rope.get("type") or "default")


def number(config: Mapping[str, Any], *keys: str) -> int:
    """The first of these that is stated, or 0. A few families state one for each layer."""
    value = next(filter(None, map(config.get, keys)), 0)
    return int(max(value) if isinstance(value, list) else value)
