"""The drafter ladder: what `--drafter auto` tries, going by a model's name and config."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ..checkpoints import metadata
from . import catalog

# A round takes several of a draft model's steps, so a larger one costs what it saves.
MIN_RATIO = 5


def candidates(
    model: str, config: Mapping[str, Any], has_mtp_head: bool = False, shrink: float = 1.0
) -> list[str]:
    """List the drafters that have weights, the best first.

    Published partners come first, then the model's own MTP head, a small sibling, and a small model
    of any vocabulary. A sibling's weights are held in `shrink` of the bits that the model's have.
    """
    text = config.get("text_config") or config
    own = [model] if has_mtp_head else []
    sibling = catalog.sibling_for(config.get("model_type", ""), text.get("vocab_size"))
    small = [
        name
        for name, share in ((sibling, shrink), (catalog.FALLBACK, 1.0))
        if name and MIN_RATIO * share * catalog.SIZES[name].parameters <= active_parameters(text)
    ]
    return list(dict.fromkeys([*catalog.drafters_for(model), *own, *small]))


def active_parameters(config: Mapping[str, Any]) -> int:
    """Estimate how many parameters a token meets, for a config of any family."""
    size = partial(metadata.size, config)
    inner = (size("inner") or 3 * size("width")) * (size("experts") or 1)
    layers = size("layers") or len(config.get("layers_block_type") or ())
    return size("width") * (3 * layers * (size("width") + inner) + size("vocab"))
