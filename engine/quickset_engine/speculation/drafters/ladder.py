"""The drafters that `auto` tries for a model. It takes no more than a name and a config."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ...models import catalog, metadata

# A round takes several of a draft model's steps, so a larger one costs what it saves.
MIN_RATIO = 5


def candidates(model: str, config: Mapping[str, Any], has_mtp_head: bool = False) -> list[str]:
    """Values of `--drafter`, the best first.

    Published partners, the model's own MTP head, a small sibling, a small model of any vocabulary,
    and last of all lookup.
    """
    text = config.get("text_config") or config
    own = [model] if has_mtp_head else []
    sibling = catalog.sibling_for(config.get("model_type", ""), text.get("vocab_size"))
    small = [
        name
        for name in (sibling, catalog.FALLBACK)
        if name and MIN_RATIO * catalog.SIZES[name].parameters <= active_parameters(text)
    ]
    return list(dict.fromkeys([*catalog.drafters_for(model), *own, *small, "lookup"]))


def active_parameters(config: Mapping[str, Any]) -> int:
    """Roughly how many parameters a token meets, for a config of any family."""
    number = partial(metadata.number, config)
    width = number("hidden_size", "n_embd", "d_model", "dim")
    inner = number("moe_intermediate_size", "intermediate_size", "block_ff_dim") or 3 * width
    inner *= number("num_experts_per_tok", "top_k_experts") or 1
    layers = number("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    layers = layers or len(config.get("layers_block_type") or ())
    return width * (3 * layers * (width + inner) + number("vocab_size"))
