"""A shortcut through layers of Llama's shape, for back ends that fuse them."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_lm.models import ernie4_5, helium, llama, mimo, ministral3, qwen2, qwen3, seed_oss

from ..backends import Backend
from . import seam
from .passes import LayerView, attend

BLOCKS = {
    llama.TransformerBlock,  # also Mistral's and SmolLM's
    qwen2.TransformerBlock,
    qwen3.TransformerBlock,
    ministral3.TransformerBlock,
    ernie4_5.DecoderLayer,
    helium.HeliumDecoderLayer,
    mimo.TransformerBlock,
    seed_oss.TransformerBlock,
}


def fuse_blocks(model: seam.Module, backend: Backend) -> None:
    if not backend.traits.fused_layers:
        return
    for block in model.layers:
        if seam.stock_class(block) in BLOCKS and all(hasattr(m, "matrix") for m in _linears(block)):
            seam.wrap(block, "__call__", DenseBlock(block, backend))


def _linears(block: seam.Module) -> list[seam.Module]:
    a, mlp = block.self_attn, block.mlp
    return [a.q_proj, a.k_proj, a.v_proj, a.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj]


class DenseBlock:
    def __init__(self, block: seam.Module, backend: Backend) -> None:
        self._backend = backend
        attention = block.self_attn
        layers = [(linear.matrix, linear.get("bias")) for linear in _linears(block)]
        first, second = block.input_layernorm, block.post_attention_layernorm
        self._dtype = first.weight.dtype
        head_dim = round(attention.scale**-2)
        self._before = first.weight, first.eps, layers[:3], head_dim
        self._after = second.weight, second.eps, layers[3:]
        self._head_norms = (attention.q_norm, attention.k_norm) if "q_norm" in attention else None
        self._rope, self._scale = attention.rope, attention.scale

    def __call__(
        self, stock: Callable[..., mx.array], x: mx.array, *args: Any, **kw: Any
    ) -> mx.array:
        """The arguments after x are a factor for the queries (only Ministral's), mask and cache."""
        *factors, mask, cache = *args, *kw.values()
        if not isinstance(cache, LayerView) or x.dtype != self._dtype:
            return stock(x, *args, **kw)
        q, k, v = self._backend.project_heads(x, *self._before)
        if self._head_norms:
            q, k = self._head_norms[0](q), self._head_norms[1](k)
        q, k = self._rope(q, offset=cache.offset), self._rope(k, offset=cache.offset)
        q = q * factors[0] if factors else q
        attended = attend(q, k, v, cache, self._scale, mask)
        return self._backend.feed_forward(x, attended, *self._after)
