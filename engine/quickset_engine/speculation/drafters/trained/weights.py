"""Puts a checkpoint's tensors into a module, strictly: a wrong drafter would only be slow."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.utils import infer_quant_config

from ....backends import Backend
from ....checkpoints.weights import weight_files
from ....models import seam
from ....models.attention import attend

Tensors = dict[str, mx.array]

# ModelOpt's scales for activations and caches, which Quickset leaves unquantised.
ACTIVATION_SCALES = re.compile(r"\.(input|k|v)_scale$")
# Small, and sensitive to rounding: convolutions, routers, and all heads but DSpark's wide tables.
DELICATE = re.compile(r"_conv\.|^head\.(?!markov_w)|\.(shared_expert_)?gate$")


def read_tensors(folder: Path) -> Tensors:
    """Lazily: only the files' headers are read."""
    stored = sorted(folder.glob("*.safetensors"))
    beside = [path for path in stored if not path.name.startswith(("model", "."))]  # an MTP head
    files = (cast(Tensors, mx.load(str(path))) for path in [*beside, *weight_files(folder)])
    return {name: tensor for file in files for name, tensor in file.items()}


def renamed(tensors: Tensors, rules: Mapping[str, str]) -> Tensors:
    """Apply each pattern's replacement to the names in turn."""
    for pattern, replacement in rules.items():
        moved = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
        if len(moved) < len(tensors):
            raise ValueError(f"it has a tensor under two names, one of which matches {pattern}")
        tensors = moved
    return tensors


def install(
    module: seam.Module, tensors: Tensors, dtype: mx.Dtype, backend: Backend, bits: int | None
) -> None:
    """Give `module` its weights and Quickset's ops. This empties `tensors`, to free them early."""
    factors = fit(module, tensors)
    module.load_weights(list(tensors.items()))
    tensors.clear()
    module.set_dtype(dtype)
    if bits:
        quantize(module, bits)
    module.eval()
    seam.install_ops(module, backend, attend)
    for path, layer in module.named_modules():
        if path in factors:
            seam.wrap(layer, "__call__", lambda call, x, by=factors[path]: call(x) * by)


def dtype_beside(target: mx.Dtype) -> mx.Dtype:
    """Drafters were trained in bfloat16, whose range float16 lacks."""
    return mx.bfloat16 if target == mx.float16 else target


def tokens_of(d2t: mx.array, vocab: int) -> mx.array:
    """The target's token for each id of a reduced vocabulary. d2t holds offsets."""
    tokens = (mx.arange(len(d2t)) + d2t).astype(mx.int32)
    if tokens.min() < 0 or tokens.max() >= vocab:
        raise ValueError("its d2t leads out of the vocabulary")
    return tokens


def quantize(module: seam.Module, bits: int) -> None:
    """Lazily, and only the matrices that are still floats."""

    def packing(path: str, layer: seam.Module) -> Any:
        if not hasattr(layer, "to_quantized") or DELICATE.search(path):
            return False
        group = next((size for size in (64, 32) if layer.weight.shape[-1] % size == 0), None)
        return group and {"group_size": group, "bits": bits}

    nn.quantize(module, class_predicate=packing)


def fit(module: seam.Module, tensors: Tensors) -> dict[str, float]:
    """Quantise the layers that are stored so, and require the same names and shapes of both.

    Returns the factor for the output of each NVFP4 layer.
    """
    factors = _from_nvfp4(tensors)

    def packing(path: str, layer: seam.Module) -> Any:
        is_packed = {f"{path}.weight", f"{path}.scales"} <= tensors.keys()
        can_pack = hasattr(layer, "to_quantized")
        return is_packed and can_pack and infer_quant_config(path, layer, tensors)

    nn.quantize(module, class_predicate=packing)
    wanted = cast(Tensors, dict(tree_flatten(module.parameters())))
    if missing := wanted.keys() - tensors.keys():
        raise ValueError(f"it lacks {_some(missing)}")
    if unknown := tensors.keys() - wanted.keys():
        raise ValueError(f"Quickset does not know {_some(unknown)}")
    for name, tensor in tensors.items():
        if tensor.shape != (shape := wanted[name].shape):
            raise ValueError(f"{name} has the shape {tensor.shape}, but its config gives {shape}")
        if _is_float(tensor) != _is_float(wanted[name]):
            raise ValueError(
                f"{name} has the type {tensor.dtype}, in no format that Quickset reads"
            )
    return factors


def _from_nvfp4(tensors: Tensors) -> dict[str, float]:
    """NVIDIA's packing is MLX's own, byte for byte, but for one more scale for the whole matrix."""
    factors = {}
    for name in list(tensors):
        path, _, last = name.rpartition(".")
        if ACTIVATION_SCALES.search(name):
            del tensors[name]
        elif last == "weight_scale_2" and {f"{path}.weight", name[:-2]} <= tensors.keys():
            factors[path] = float(tensors.pop(name))
            tensors[f"{path}.weight"] = tensors[f"{path}.weight"].view(mx.uint32)
            tensors[f"{path}.scales"] = tensors.pop(f"{path}.weight_scale")
            if f"{path}.bias" in tensors:
                tensors[f"{path}.bias"] = tensors[f"{path}.bias"].astype(mx.float32) / factors[path]
    return factors


def _is_float(tensor: mx.array) -> bool:
    return mx.issubdtype(tensor.dtype, mx.floating)


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(sorted(names)[:3])}{more}"
