"""SmolVLM's language model is mlx-lm's Llama, under other names."""

import re
from typing import Any

from mlx_lm.models import llama

TYPES = "idefics3", "smolvlm"
# As transformers saves it, and as mlx-vlm does.
TEXT = re.compile(r"^(?:model\.text_model|language_model)\.|^(?=lm_head\.)")


class Args:
    @staticmethod
    def from_dict(config: dict[str, Any]) -> Any:
        return llama.ModelArgs.from_dict(config["text_config"] | {"model_type": "llama"})


class Model(llama.Model):  # type: ignore[misc]
    def sanitize(self, weights: dict[str, Any]) -> Any:
        own = {TEXT.sub("", name): weight for name, weight in weights.items() if TEXT.match(name)}
        return super().sanitize(
            {name if name.startswith("lm_head.") else f"model.{name}": w for name, w in own.items()}
        )
