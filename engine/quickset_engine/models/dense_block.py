"""A shortcut through layers of Llama's shape, for back ends that fuse them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import (
    ernie4_5,
    helium,
    llama,
    mimo,
    ministral3,
    qwen2,
    qwen3,
    rope_utils,
    seed_oss,
    smollm3,
)

from ..backends import Backend
from ..backends.ops.dense_blocks import DenseLayer, RopeSettings
from . import seam
from .passes import LayerView, Pass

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
ROPES = {nn.RoPE, rope_utils.Llama3RoPE, rope_utils.YarnRoPE, smollm3.NoPE}


def fuse_blocks(model: seam.Module, backend: Backend) -> bool:
    """Return whether all layers are fused. The first then runs all, unless outputs are kept."""
    layers = enumerate(model.layers if backend.traits.fused_layers else ())
    dense = {index: layer for index, layer in layers if _is_dense(layer)}
    whole = Run(model.layers, 0, backend) if len(dense) == len(model.layers) else None
    for index, layer in dense.items():
        seam.wrap(layer, "__call__", partial(_call, Run([layer], index, backend), whole))
    return whole is not None


class Run:
    """Consecutive layers, as one op."""

    def __init__(self, layers: Sequence[seam.Module], first: int, backend: Backend) -> None:
        blocks = [_block(layer) for layer in layers]
        self.first, self._end = first, first + len(layers)
        self.dtype = blocks[0].norms[0].dtype
        self._op = backend.dense_blocks(blocks)
        shape = 1, layers[0].self_attn.n_kv_heads, 1, blocks[0].head_dim
        self._slot = mx.zeros(shape, self.dtype)

    def __call__(self, x: mx.array, current: Pass, *factors: mx.array) -> mx.array:
        members = list(zip(current.caches, current.layouts, strict=True))
        stores: list[Any] = []
        for index in range(self.first, self._end):
            for cache, layout in members:
                stores.append(cache.layers[index])
                stores[-1].make_room(layout.start, layout.nodes, self._slot, self._slot)
        trees = [(layout.parents, layout.rows) for layout in current.layouts]
        histories = [(*kv.buffers, kv.past, kv.window) for kv in stores]
        x, *written = self._op(x, current.positions.array, trees, histories, *factors)
        for index, kv in enumerate(stores):
            kv.buffers = written[2 * index : 2 * index + 2]
        return x


def _call(
    own: Run,
    whole: Run | None,
    stock: Callable[..., mx.array],
    x: mx.array,
    *args: Any,
    **kw: Any,
) -> mx.array:
    """The arguments after x are a factor for the queries (only Ministral's), mask and cache."""
    *factors, _, cache = *args, *kw.values()
    if not isinstance(cache, LayerView) or cache.current.images or x.dtype != own.dtype:
        return stock(x, *args, **kw)
    if not whole or cache.current.aux_layers:
        return own(x, cache.current, *factors)
    return x if own.first else whole(x, cache.current, *factors)


def _is_dense(layer: seam.Module) -> bool:
    return (
        seam.stock_class(layer) in BLOCKS
        and seam.stock_class(layer.self_attn.rope) in ROPES
        and isinstance(layer.input_layernorm, nn.RMSNorm)
        and all(hasattr(linear, "matrix") for linear in _linears(layer))
    )


def _block(layer: seam.Module) -> DenseLayer:
    attention = layer.self_attn
    norms = [layer.input_layernorm, layer.post_attention_layernorm]
    norms += [attention.q_norm, attention.k_norm] if "q_norm" in attention else []
    gain = attention.rope.mscale if isinstance(attention.rope, rope_utils.YarnRoPE) else 1.0
    return DenseLayer(
        [(linear.matrix, linear.get("bias")) for linear in _linears(layer)],
        [norm.weight for norm in norms],
        norms[0].eps,
        round(attention.scale**-2),
        attention.scale,
        _settings(attention.rope),
        float(mx.array(gain, norms[0].weight.dtype)),  # rounded, as MLX's product would
    )


def _linears(block: seam.Module) -> list[seam.Module]:
    a, mlp = block.self_attn, block.mlp
    return [a.q_proj, a.k_proj, a.v_proj, a.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj]


def _settings(rope: seam.Module) -> RopeSettings | None:
    if isinstance(rope, smollm3.NoPE):
        return None
    if isinstance(rope, nn.RoPE):
        return rope.dims, rope.traditional, rope.base, rope.scale, None
    return rope.dims, rope.traditional, None, 1.0, rope._freqs
