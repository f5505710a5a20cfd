"""Builds mlx-lm's module for a checkpoint. MLX is lazy, so no weight is read yet."""

from contextlib import redirect_stdout
from typing import Any

import mlx.core as mx
from mlx_lm import utils

from ..checkpoints import Checkpoint, metadata
from ..checkpoints.checkpoint import plain_path
from . import seam
from .families import smolvlm

GROUP_SIZE = 64
DTYPES = {"float32": mx.float32, "float16": mx.float16}
MODES = {"mxfp4": (32, 4, "mxfp4"), "modelopt": (16, 4, "nvfp4"), "mxfp8": (32, 8, "mxfp8")}


def lazy_module(
    checkpoint: Checkpoint, classes: tuple[type, type] | None = None, **changes: Any
) -> seam.Module:
    """Build it on the weights' files. `classes` replace mlx-lm's model and its arguments."""
    own = {"get_model_classes": lambda config: classes or smolvlm.classes(config)}
    with plain_path(checkpoint.folder) as folder:
        changes = metadata.rope_settings(checkpoint.config) | changes
        module, config = utils.load_model(folder, lazy=True, model_config=changes, **own)
    if checkpoint.quantize_to:
        with redirect_stdout(None):
            utils.quantize_model(module, config, GROUP_SIZE, checkpoint.quantize_to)
    return module


def blank_module(checkpoint: Checkpoint) -> seam.Module:
    """Build it from the config alone, with weights of the types that the config states."""
    config = checkpoint.config | metadata.rope_settings(checkpoint.config)
    stated = checkpoint.text_config | config
    model_class, args_class = smolvlm.classes(config)
    module = model_class(args_class.from_dict(config))
    module.set_dtype(DTYPES.get(stated.get("dtype") or stated.get("torch_dtype", ""), mx.bfloat16))
    module.eval()
    if not checkpoint.bits:
        return module
    stored = stated.get("quantization") or stated.get("quantization_config") or {}
    own = stored.get("group_size", GROUP_SIZE), checkpoint.bits, stored.get("mode", "affine")
    group, bits, mode = MODES.get(stored.get("quant_method", ""), own)
    usual = getattr(module, "quant_predicate", None) or (lambda *_: True)

    def packing(path: str, layer: seam.Module) -> Any:
        is_left = stored.get("quant_method") == "mxfp4" and not isinstance(layer, seam.EXPERTS)
        return stored.get(path, not is_left and usual(path, layer))

    with redirect_stdout(None):
        utils.quantize_model(module, {}, group, bits, mode, quant_predicate=packing)
    return module
