"""Reads the facts that a checkpoint may state in several places or under several names."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from .reading import Config, text_settings

CONTEXT_KEYS = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length"
DEFAULT_CONTEXT = 32768  # for configs that state none
SIZES = {  # the keys under which families state each
    "width": ("hidden_size", "n_embd", "d_model", "dim"),
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "inner": ("moe_intermediate_size", "intermediate_size", "block_ff_dim"),
    "experts": ("num_experts_per_tok", "top_k_experts"),  # that a token meets in one layer
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "kv_heads": ("num_key_value_heads",),
    "head_dim": ("head_dim",),
    "vocab": ("vocab_size",),
}


def eos_tokens(folder: Path) -> list[int]:
    """Return the end-of-sequence tokens of both config files. The tokenizer adds its own."""
    tokens: set[int] = set()
    for name in "config.json", "generation_config.json":
        with suppress(FileNotFoundError, ValueError):
            config = json.loads((folder / name).read_bytes())
            for source in config, config.get("text_config") or {}:
                stated = source.get("eos_token_id")
                tokens.update([stated] if isinstance(stated, int) else stated or ())
    return sorted(token for token in tokens if token >= 0)


def context(config: Config) -> int:
    """Return the context length. YaRN can raise it above the length that the config states."""
    text = config | (config.get("text_config") or {})
    if not any(map(text.get, CONTEXT_KEYS)):
        text |= text_settings(config)
    stated = next(filter(None, map(text.get, CONTEXT_KEYS)), DEFAULT_CONTEXT)
    for rope in text.get("rope_scaling") or {}, text.get("rope_parameters") or {}:
        if rope_type(rope := rope.get("full_attention") or rope) == "yarn":
            original = rope.get("original_max_position_embeddings") or stated
            return int(max(stated, original * (rope.get("factor") or 1)))
    return int(stated)


def rope_type(rope: Config) -> str:
    return str(rope.get("rope_type") or rope.get("type") or "default")


def size(config: Mapping[str, Any], name: str) -> int:
    """Return one of `SIZES`, or 0 if it is not stated. Of one for each layer, take the largest."""
    value = next(filter(None, map(config.get, SIZES[name])), 0)
    return int(max(value) if isinstance(value, list) else value)
