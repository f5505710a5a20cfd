"""The first OLMo is mlx-lm's Llama, with layer norms that have no weights."""

import sys

import mlx.nn as nn
from mlx_lm.models import llama

ModelArgs = llama.ModelArgs
# mlx-lm's module of this name ends the process unless torch is installed, and even its loader of
# tokenizers imports it. So this one takes its place.
sys.modules["mlx_lm.models.olmo"] = sys.modules[__name__]


class Model(llama.Model):  # type: ignore[misc]
    def __init__(self, args: llama.ModelArgs) -> None:
        super().__init__(args)
        norm = nn.LayerNorm(args.hidden_size, args.rms_norm_eps, affine=False)
        self.model.norm = norm
        for layer in self.layers:
            layer.input_layernorm = layer.post_attention_layernorm = norm
