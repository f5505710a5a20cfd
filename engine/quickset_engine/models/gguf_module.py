"""Builds mlx-lm's module on a GGUF file. Each matrix is read when the back end takes its layer."""

import math
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm import utils

from ..backends import Backend, Traits
from ..backends.ops.blocks import BLOCKS, FLOATS, number_of
from ..checkpoints import GgufCheckpoint
from ..checkpoints.gguf.file import Tensor
from ..errors import LoadError
from . import seam
from .build import GROUP_SIZE, bare_module
from .gguf_tensors import Tensors, arranged, stored_name

KEPT_WIDE = "A_log"


def gguf_module(checkpoint: GgufCheckpoint) -> seam.Module:
    """Raise a `LoadError` unless the file's tensors and the module's parameters pair off."""
    tensors = arranged(checkpoint)
    dtype = _activations(checkpoint, tensors) if checkpoint.is_whole else mx.bfloat16
    module = bare_module(checkpoint, dtype)
    if "output.weight" not in tensors and "lm_head" in module:  # Gemma 3 always builds one
        module.pop("lm_head")
        module.tie_word_embeddings = True
    if (divisors := tensors.pop("rope_freqs.weight", None)) is not None:
        _scale_ropes(module, checkpoint.config["rope_parameters"]["rope_theta"], divisors)
    matrices = _take_vectors(module, tensors, dtype, checkpoint.name)
    if checkpoint.quantize_to:
        with redirect_stdout(None):
            utils.quantize_model(module, {}, GROUP_SIZE, checkpoint.quantize_to)
    for path, layer in module.named_modules():
        if tensor := matrices.get(f"{path}.weight"):
            keys = checkpoint.config["linear_num_key_heads"] if "attn.out_proj" in path else 0
            heads = (keys, -1, checkpoint.config["linear_value_head_dim"]) if keys else None
            seam.override(layer, tensor=tensor, read_weight=_reader(tensor, dtype, heads))
    return module


def held_bytes(module: seam.Module, traits: Traits, dtype: mx.Dtype) -> int:
    """Count what the weights will take, before they are read."""
    total = seam.weight_bytes(module)
    for layer in module.modules():
        if (tensor := getattr(layer, "tensor", None)) and tensor.kind in BLOCKS:
            count, bits = math.prod(tensor.shape), BLOCKS[tensor.kind].packed_bits
            held = count * bits // 8 if traits.packs_weights else count * dtype.size
            total += int(tensor.nbytes if traits.keeps_blocks else held) - layer.weight.nbytes
    return total


def _activations(checkpoint: GgufCheckpoint, tensors: Tensors) -> mx.Dtype:
    """Find the type that the model was published in: that which holds its floats exactly."""
    kinds = {tensor.kind for tensor in checkpoint.tensors.values()}
    if kinds == {"F32"}:
        return mx.float32
    norms = [
        v for k, v in tensors.items() if k.endswith(("attn_norm.weight", "output_norm.weight"))
    ]
    sample = mx.array(np.concatenate(norms))
    is_half = {d: mx.array_equal(sample.astype(d), sample) for d in (mx.bfloat16, mx.float16)}
    is_shifted = checkpoint.config["model_type"].startswith(("qwen3_5", "gemma3"))
    if "BF16" in kinds or is_half[mx.bfloat16] or is_shifted:
        return mx.bfloat16
    return mx.float16 if is_half[mx.float16] or checkpoint.main_type == "F16" else mx.bfloat16


def _scale_ropes(module: seam.Module, base: float, divisors: Any) -> None:
    periods = mx.array(base ** (np.arange(len(divisors)) / len(divisors)) * divisors, mx.float32)
    for rope in module.modules():
        if "_freqs" in rope:
            rope._freqs = periods


def _take_vectors(
    module: seam.Module, tensors: Tensors, dtype: mx.Dtype, name: str
) -> dict[str, Tensor]:
    """Put the small tensors into the module. Return the matrices, by their parameters' paths."""
    vectors, matrices = [], {}
    for path, blank in dict(tree_flatten(module.parameters())).items():
        if (tensor := tensors.pop(stored := stored_name(path), None)) is None:
            raise LoadError(f"{name} lacks the tensor {stored}")
        if _squeezed(tensor.shape) != _squeezed(blank.shape):
            raise LoadError(f"{name} has {stored} as {tensor.shape}, not {blank.shape}")
        if isinstance(tensor, Tensor) and tensor.shape == blank.shape:
            matrices[path] = tensor
        else:
            array = mx.array(tensor.values() if isinstance(tensor, Tensor) else tensor)
            array = array if path.endswith(KEPT_WIDE) else array.astype(dtype)
            vectors.append((path, array.reshape(blank.shape)))
    if tensors:
        raise LoadError(f"cannot serve {name}: Quickset has no use for its tensor {min(tensors)}")
    module.update(tree_unflatten(vectors))
    return matrices


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size > 1]


def _reader(
    tensor: Tensor, dtype: mx.Dtype, heads: tuple[int, int, int] | None
) -> Callable[[seam.Module, Backend], None]:
    """With `heads`, the stored inputs go by a value head's rank within its key head."""

    def read_weight(layer: seam.Module, backend: Backend) -> None:
        data = mx.array(tensor.read())
        if tensor.kind in BLOCKS:
            layer.pop("weight")
            matrix = backend.block_matrix(data, number_of(tensor.kind), tensor.shape[-1], dtype)
            seam.route(layer, matrix, tensor.shape[-2])
        else:
            _set_floats(layer, data.view(FLOATS[tensor.kind]).astype(dtype), backend)
        if heads:  # a block spans several heads, so the activations move in the weights' place
            seam.wrap(layer, "__call__", partial(_by_rank, heads))

    return read_weight


def _set_floats(layer: seam.Module, weight: mx.array, backend: Backend) -> None:
    if "scales" in layer:
        layer.weight, layer.scales, layer.biases = mx.quantize(weight, layer.group_size, layer.bits)
    else:
        layer.weight = weight
    if seam.wants_matrix(layer, backend):
        seam.use_matrix(layer, backend)


def _by_rank(heads: tuple[int, int, int], linear: Callable[..., mx.array], x: mx.array) -> mx.array:
    return linear(mx.unflatten(x, -1, heads).swapaxes(-2, -3).reshape(x.shape))
