"""Restates a config in the keys that mlx-lm reads, with the values that transformers would use."""

import copy

from ..checkpoints import metadata
from ..checkpoints.reading import Config, text_settings
from .families.keys import FULL, KEYS

TIED = "tie_word_embeddings"
# The `model_type` under which mlx-lm has each. Some text models it has only in a multimodal one.
SYNONYMS = {"gemma4_unified_text": "gemma4_text", "ministral": "mistral"}
WRAPPED = {
    "gemma3n_text": "gemma3n",
    "llama4_text": "llama4",
    "qwen3_5_text": "qwen3_5",
    "qwen3_5_moe_text": "qwen3_5_moe",
}


def arguments(config: Config, has_own_head: bool | None = None) -> Config:
    """Return the config for mlx-lm. `has_own_head` is None while the weights are not here."""
    config = copy.deepcopy(config)  # mlx-lm edits what it is given
    settings, stated = text_settings(config), config.get("text_config") or config
    text = _completed(stated, settings) if settings else stated | _older_rope_keys(stated)
    is_tied = False if has_own_head else _is_tied(config, settings, has_own_head is not None)
    tied = {} if is_tied is None else {TIED: is_tied}
    text, family = text | tied, family_of(config)
    if config.get("text_config"):
        vocab = {"vocab_size": text["vocab_size"]} if "vocab_size" in text else {}
        return config | tied | vocab | {"text_config": text}
    if family in WRAPPED:
        return text | {"model_type": WRAPPED[family], "text_config": text}
    return text | {"model_type": SYNONYMS.get(family, config["model_type"])}


def family_of(config: Config) -> str:
    """Return the `model_type`. Llama 4 without experts is another family in mlx-lm."""
    family: str = config["model_type"]
    is_dense = family == "llama4_text" and not text_settings(config).get("moe_layers")
    return "llama4_dense" if is_dense else family


def _completed(stated: Config, settings: Config) -> Config:
    """Fill in what a config leaves to transformers. What it states stays, since mlx-lm needs it."""
    text = stated | settings | {key: value for key, value in stated.items() if value is not None}
    if heads := metadata.size(text, "heads"):
        text["head_dim"] = text.get("head_dim") or metadata.size(text, "width") // heads
    if rope := settings.get("rope_parameters"):
        rope = rope.get(FULL) or rope
        text |= _bases(rope)
        # `install_ropes` does the scaling. Attention itself reads these two keys.
        is_read = rope.get("mscale_all_dim") or rope.get("alpha")
        text["rope_scaling"] = rope | {"type": rope["rope_type"]} if is_read else None
    return text | KEYS[family](text) if (family := settings["model_type"]) in KEYS else text


def _older_rope_keys(stated: Config) -> Config:
    """Translate `rope_parameters`, for a family that transformers does not know."""
    rope = stated.get("rope_parameters") or {}
    keys = {key: value for key, value in _bases(rope).items() if stated.get(key) is None}
    scaling = stated.get("rope_scaling") or rope
    if metadata.rope_type(scaling) == "yarn" and (length := stated.get("max_position_embeddings")):
        scaling = {"original_max_position_embeddings": length} | scaling
    return keys if metadata.rope_type(scaling) == "default" else keys | {"rope_scaling": scaling}


def _bases(rope: Config) -> Config:
    return {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}


def _is_tied(config: Config, settings: Config, lacks_own_head: bool) -> bool | None:
    """Return None to leave it to mlx-lm. Some conversions tie their head without saying so."""
    if stated := [part[TIED] for part in (config, config.get("text_config") or {}) if TIED in part]:
        return any(stated)
    return True if settings and lacks_own_head else settings.get(TIED)
