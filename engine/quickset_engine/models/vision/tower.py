"""Loads mlx-vlm's model without its language model, and puts the back end's ops in it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ...backends import Backend, Layout
from ...tree import Tree
from .. import seam
from ..checkpoint import Checkpoint, plain_path
from ..passes import attend

UNUSED = "language_model", "audio_tower", "embed_audio"


def load_tower(checkpoint: Checkpoint, backend: Backend) -> tuple[seam.Module, mx.Dtype]:
    """And the type of its activations."""
    from mlx_vlm.utils import load_model

    with checkpoint.reading("vision tower"), plain_path(checkpoint.folder) as folder:
        model = load_model(folder, lazy=True)
        for name in UNUSED:
            model.pop(name, None)
        norms = (module for name, module in model.named_modules() if "norm" in name)
        dtype = next(norm.weight.dtype for norm in norms if "weight" in norm)
        seam.install_ops(model, backend, attend)
    for module in model.modules():
        _adapt(module, backend)
    return model, dtype


def _adapt(module: seam.Module, backend: Backend) -> None:
    kind = seam.stock_class(module)
    if kind is nn.Conv2d and backend.traits.packs_weights:
        matrix = backend.matrix(module.weight.flatten(1))
        patch, bias = module.weight.shape[1], module.get("bias")
        seam.override(module, __call__=lambda _, x: matrix.apply(_patches(x, patch), bias))
    elif kind.__name__.endswith("Attention"):
        attention = partial(_attention, backend)
        ours = type(module).__call__.__globals__["mx"]
        fast = seam.namespace(ours.fast, scaled_dot_product_attention=attention)
        seam.rebind(module, mx=seam.namespace(ours, fast=fast), ensure_fused_sdpa=attention)
    elif kind.__name__.endswith(("Layer", "Block")):
        seam.wrap(module, "__call__", _evaluated)


def _patches(x: mx.array, side: int) -> mx.array:
    """A convolution whose stride is its size is a matmul over these."""
    batch, height, width, _ = x.shape
    return x.reshape(batch, height // side, side, width // side, -1).swapaxes(2, 3).flatten(3)


def _attention(
    backend: Backend, q: mx.array, k: mx.array, v: mx.array, scale: float, mask: None = None
) -> mx.array:
    """A tile has no padding, so each patch sees all others."""
    if not backend.traits.rows_as_heads:
        from mlx_vlm.models.base import ensure_fused_sdpa

        fused: mx.array = ensure_fused_sdpa(q, k, v, scale)
        return fused
    heads, last = q.reshape(1, -1, 1, q.shape[-1]), Layout(Tree.chain([0]))
    return backend.attention(heads, k, v, last, k.shape[2] - 1, scale, None, None).reshape(q.shape)


def _evaluated(layer: Callable[..., mx.array], *args: Any, **kw: Any) -> mx.array:
    """So that only one layer's activations are alive at a time."""
    mx.eval(out := layer(*args, **kw))
    return out
