"""The layers that all block drafters share: Qwen3's, attending to the target's hidden states."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.qwen3 import MLP
from mlx_lm.models.rope_utils import initialize_rope

from ....cache.kv import KeyValues
from .block_pass import BlockPass
from .config import BlockConfig, Settings

Sublayer = Callable[[mx.array], mx.array]


class Attention(nn.Module):
    def __init__(self, config: BlockConfig, index: int, has_sinks: bool) -> None:
        super().__init__()
        settings, width = config.settings, config.width
        heads = settings.number("num_attention_heads")
        kv_heads = settings.get("num_key_value_heads", default=heads)
        self.dim = dim = settings.get("head_dim", default=width // heads)
        self.index, self.is_causal = index, config.layers[index].is_causal
        linear = partial(nn.Linear, bias=bool(settings.get("attention_bias")))
        self.q_proj, self.o_proj = linear(width, heads * dim), linear(heads * dim, width)
        self.k_proj, self.v_proj = linear(width, kv_heads * dim), linear(width, kv_heads * dim)
        self.q_norm, self.k_norm = nn.RMSNorm(dim, config.eps), nn.RMSNorm(dim, config.eps)
        self.rope = rope_for(settings, dim)
        if has_sinks:
            self.attention_sink_bias = mx.zeros(heads)

    def __call__(self, contexts: Sequence[mx.array], current: BlockPass, x: mx.array) -> mx.array:
        stores = self.store(current.interleave(contexts, x), current)
        queries = self.q_norm(self._heads(self.q_proj(x.flatten(0, 1))))
        queries = self.rope(queries, offset=current.query_positions)
        out = current.attend(queries, stores, self.is_causal, self.get("attention_sink_bias"))
        y: mx.array = self.o_proj(out.swapaxes(1, 2).reshape(*x.shape[:2], -1))
        return y

    def store(self, rows: mx.array, current: BlockPass) -> list[KeyValues]:
        keys = self.rope(self.k_norm(self._heads(self.k_proj(rows))), offset=current.key_positions)
        return current.store(self.index, keys, self._heads(self.v_proj(rows)))

    def _heads(self, x: mx.array) -> mx.array:
        return x.reshape(1, len(x), -1, self.dim).swapaxes(1, 2)


def rope_for(settings: Settings, dim: int) -> Callable[..., mx.array]:
    """Over the whole head, even where the config repeats the target's partial_rotary_factor."""
    stated = settings.get("rope_parameters", default={})
    stated = stated.get("sliding_attention", stated)  # speculators uses these for all layers
    rope: Callable[..., mx.array] = initialize_rope(
        dim,
        stated.get("rope_theta") or settings.number("rope_theta"),
        traditional=not settings.get("rope_is_neox_style", "is_neox_style", default=True),
        scaling_config=settings.get("rope_scaling") or stated,
        max_position_embeddings=settings.get("max_position_embeddings"),
    )
    return rope


class Convolutions(nn.Module):
    """DFlash2's causal convolutions along the block, one before a sublayer and one after it.

    A kernel is a fixed part for each channel, plus a part for each group of channels that the
    sublayer's input sets.
    """

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.size = config.settings.number("conv_kernel_size")
        self.groups = config.width // config.settings.number("conv_group_size")
        self.base_kernel = mx.zeros((2, self.size, config.width))
        self.kernel_projection = nn.Linear(config.width, 2 * self.size * self.groups, bias=False)

    def __call__(self, sublayer: Sublayer, x: mx.array) -> mx.array:
        shape = (2, self.size, self.groups, -1)
        varying = self.kernel_projection(x).reshape(*x.shape[:2], *shape)
        kernels = (self.base_kernel.reshape(shape) + varying).flatten(-2)
        return _convolve(sublayer(_convolve(x, kernels[:, :, 0])), kernels[:, :, 1])


def _convolve(x: mx.array, kernels: mx.array) -> mx.array:
    """x is [sequences, slots, width], and `kernels` is [sequences, slots, lag, width]."""
    y = x * kernels[:, :, 0]
    for lag in range(1, kernels.shape[2]):
        y = y + mx.pad(x[:, :-lag], [(0, 0), (lag, 0), (0, 0)]) * kernels[:, :, lag]
    return y


class Layer(nn.Module):
    def __init__(self, config: BlockConfig, index: int, has_sinks: bool) -> None:
        super().__init__()
        self.self_attn = Attention(config, index, has_sinks)
        self.mlp = MLP(config.width, config.settings.number("intermediate_size"))
        self.input_layernorm = nn.RMSNorm(config.width, config.eps)
        self.post_attention_layernorm = nn.RMSNorm(config.width, config.eps)
        if config.settings.get("conv_kernel_size"):
            self.attention_conv, self.mlp_conv = Convolutions(config), Convolutions(config)

    def __call__(self, x: mx.array, contexts: Sequence[mx.array], current: BlockPass) -> mx.array:
        attention = partial(self.self_attn, contexts, current)
        x = x + self._run("attention_conv", attention, self.input_layernorm(x))
        return x + self._run("mlp_conv", self.mlp, self.post_attention_layernorm(x))

    def _run(self, convolutions: str, sublayer: Sublayer, x: mx.array) -> mx.array:
        y: mx.array = self[convolutions](sublayer, x) if convolutions in self else sublayer(x)
        return y


class Backbone(nn.Module):
    def __init__(self, config: BlockConfig, has_sinks: bool) -> None:
        super().__init__()
        self.fc = nn.Linear(len(config.aux_layers) * config.width, config.width, bias=False)
        self.hidden_norm = nn.RMSNorm(config.width, config.eps)
        self.layers = [Layer(config, index, has_sinks) for index in range(len(config.layers))]
        self.norm = nn.RMSNorm(config.width, config.eps)

    def __call__(self, x: mx.array, contexts: Sequence[mx.array], current: BlockPass) -> mx.array:
        """From embedded blocks [sequences, slots, width] to their hidden states."""
        for index, layer in enumerate(self.layers):
            x = layer(x, contexts, current)
            current.start(index, x)
        hidden: mx.array = self.norm(x)
        return hidden

    def contexts(self, aux_states: Sequence[mx.array]) -> list[mx.array]:
        """Each sequence's rows as every layer reads them, without the layer's own norm."""
        rows = self.hidden_norm(self.fc(mx.concatenate(list(aux_states))))
        ends = accumulate(map(len, aux_states))
        return [rows[end - len(own) : end] for own, end in zip(aux_states, ends, strict=True)]
