"""SmolVLM's language model is mlx-lm's Llama, under other names."""

import re
from typing import Any

from mlx_lm import utils
from mlx_lm.models import llama

TYPES = "idefics3", "smolvlm"
# As transformers saves it, and as mlx-vlm does.
TEXT = re.compile(r"^(?:model\.text_model|language_model)\.|^(?=lm_head\.)")
DEFAULTS = {"tie_word_embeddings": False, "num_hidden_layers": 32, "num_attention_heads": 32}


class Args:
    @staticmethod
    def from_dict(config: dict[str, Any]) -> Any:
        text = config["text_config"]
        rope = {"rope_theta": (text.get("rope_parameters") or {}).get("rope_theta", 10000)}
        return llama.ModelArgs.from_dict(DEFAULTS | rope | text | {"model_type": "llama"})


class Model(llama.Model):  # type: ignore[misc]
    def sanitize(self, weights: dict[str, Any]) -> Any:
        own = {TEXT.sub("", name): weight for name, weight in weights.items() if TEXT.match(name)}
        return super().sanitize(
            {name if name.startswith("lm_head.") else f"model.{name}": w for name, w in own.items()}
        )


def classes(config: dict[str, Any]) -> Any:
    """Return the classes of any checkpoint's model and of its arguments."""
    return (Model, Args) if config.get("model_type") in TYPES else utils._get_classes(config)
