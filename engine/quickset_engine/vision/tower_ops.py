"""Puts the back end's ops into mlx-vlm's vision towers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..backends import AttentionMetadata, Backend, Layout
from ..models import seam
from ..models.attention import attend
from ..tree import Tree
from .family import Family
from .weights import lazy_tower


def load_tower(
    family: Family, backend: Backend, outputs: list[mx.array]
) -> tuple[seam.Module, mx.Dtype]:
    """Load the tower, and return it with the type of its activations.

    A call adds each layer's lazy output to `outputs`, so that they can be evaluated one by one.
    """
    with family.checkpoint.reading("vision tower"):
        model = lazy_tower(family)
        norms = (module for name, module in model.named_modules() if "norm" in name)
        dtype = next(norm.weight.dtype for norm in norms if "weight" in norm)
        seam.install_ops(model, backend, attend)
    for module in model.modules():
        _adapt(module, backend, outputs)
    return model, dtype


def _adapt(module: seam.Module, backend: Backend, outputs: list[mx.array]) -> None:
    from mlx_vlm.models.gemma4.vision import VisionAttention as Gemma4Attention

    kind, attention = seam.stock_class(module), partial(_attention, backend)
    if kind is Gemma4Attention:
        seam.override(module, __call__=lambda *args: _gemma4_attention(attention, *args))
    elif kind.__name__.endswith("Attention"):
        ours = type(module).__call__.__globals__["mx"]
        fast = seam.namespace(ours.fast, scaled_dot_product_attention=attention)
        seam.rebind(module, mx=seam.namespace(ours, fast=fast), ensure_fused_sdpa=attention)
    elif kind.__name__.endswith(("Layer", "Block")):
        seam.wrap(module, "__call__", partial(_noted, outputs))
    elif backend.traits.packs_weights:
        _use_kernels(module, kind, backend)


def _use_kernels(module: seam.Module, kind: type, backend: Backend) -> None:
    """Use kernels for the ops that a language model lacks, and for matmuls in other guises."""
    from mlx_vlm.models.gemma4.vision import VisionMLP, VisionPatchEmbedder

    def call(forward: Callable[[mx.array], mx.array]) -> None:
        seam.override(module, __call__=staticmethod(forward))

    tanh_gelu = partial(backend.gelu, tanh=True)
    if kind is nn.GELU:
        seam.rebind(module, gelu=backend.gelu, gelu_approx=tanh_gelu)
    elif kind is VisionMLP:
        seam.rebind(module, nn=seam.namespace(nn, gelu_approx=tanh_gelu))
    elif kind is nn.LayerNorm:
        norm = module.weight, module.bias, module.eps
        call(lambda x: backend.add_norm(x, mx.zeros_like(x), *norm))
    elif kind is nn.Conv2d:
        matrix, side = backend.matrix(module.weight.flatten(1)), module.weight.shape[1]
        call(lambda x: matrix.apply(_patches(x, side), module.get("bias")))
    elif kind.__name__ == "PatchEmbed":  # Qwen's, of which there are several copies
        matrix = backend.matrix(module.proj.weight.moveaxis(4, 1).flatten(1))
        call(lambda x: matrix.apply(x, module.proj.bias))
    elif kind is VisionPatchEmbedder:  # it multiplies the table by one-hot rows
        x, y = module.position_embedding_table
        seam.override(module, _position_embeddings=lambda _, at, __: x[at[..., 0]] + y[at[..., 1]])


def _patches(x: mx.array, side: int) -> mx.array:
    """Cut x into patches, over which a convolution whose stride is its size is a matmul."""
    batch, height, width, _ = x.shape
    return x.reshape(batch, height // side, side, width // side, -1).swapaxes(2, 3).flatten(3)


def _attention(
    backend: Backend, q: mx.array, k: mx.array, v: mx.array, scale: float, mask: None = None
) -> mx.array:
    """A tile has no padding, so each patch sees all others."""
    if not backend.traits.fused_attention:
        from mlx_vlm.models.base import ensure_fused_sdpa

        fused: mx.array = ensure_fused_sdpa(q, k, v, scale)
        return fused
    patches = Layout(Tree.chain(range(q.shape[2])), two_way=True)
    return backend.attention(q, k, v, AttentionMetadata(patches, 0, scale))


def _gemma4_attention(
    attention: Callable[..., mx.array], m: seam.Module, x: mx.array, at: mx.array, _mask: Any = None
) -> mx.array:
    """Stand in for Gemma 4's attention, which imports its op where no name can be rebound."""
    from mlx_vlm.models.gemma4.vision import apply_multidimensional_rope as rope

    parts = (m.q_proj, m.q_norm), (m.k_proj, m.k_norm), (m.v_proj, m._v_norm)
    q, k, v = (norm(mx.unflatten(project(x), -1, (-1, m.head_dim))) for project, norm in parts)
    q, k = rope(q, at, m.rope_base_frequency), rope(k, at, m.rope_base_frequency)
    attended = attention(*(heads.swapaxes(1, 2) for heads in (q, k, v)), 1.0)
    out: mx.array = m.o_proj(attended.swapaxes(1, 2).flatten(2))
    return out


def _noted(outputs: list[mx.array], layer: Callable[..., mx.array], *args: Any, **kw: Any) -> Any:
    outputs.append(out := layer(*args, **kw))
    return out
