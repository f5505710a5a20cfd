"""Builds mlx-lm's module for a checkpoint. MLX is lazy, so no weight is read yet."""

import inspect
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm import utils
from mlx_lm.models.base import BaseModelArgs

from ..checkpoints import Checkpoint, GgufCheckpoint
from ..checkpoints.checkpoint import plain_path
from ..checkpoints.reading import Config, text_settings
from ..checkpoints.tensors import has_own_head
from ..errors import LoadError
from . import seam
from .arguments import arguments, family_of
from .families import smolvlm
from .families.corrections import CORRECTIONS
from .refusals import require_support
from .rope import install_ropes
from .weights import fit_weights
from .windows import install_windows

GROUP_SIZE = 64
DTYPES = {"float32": mx.float32, "float16": mx.float16}
MODES = {"mxfp4": (32, 4, "mxfp4"), "modelopt": (16, 4, "nvfp4"), "mxfp8": (32, 8, "mxfp8")}


def lazy_module(
    checkpoint: Checkpoint, classes: tuple[type, type] | None = None, **changes: Any
) -> seam.Module:
    """Build it on the weights' files. `classes` replace mlx-lm's model and its arguments."""
    if isinstance(checkpoint, GgufCheckpoint):
        raise LoadError(f"{checkpoint.name} is in GGUF, and this needs a model's safetensors")
    require_support(checkpoint)
    with plain_path(checkpoint.path) as folder:
        config = arguments(checkpoint.config, has_own_head(folder)) | changes
        own = classes or _fitting(checkpoint, config)
        module, config = utils.load_model(
            folder, lazy=True, model_config=config, get_model_classes=lambda config: own
        )
    _correct(module, checkpoint)
    if checkpoint.quantize_to:
        with redirect_stdout(None):
            utils.quantize_model(module, config, GROUP_SIZE, checkpoint.quantize_to)
    return module


def bare_module(checkpoint: Checkpoint, dtype: mx.Dtype) -> seam.Module:
    """Build it from the config alone, with random weights that must never be evaluated."""
    require_support(checkpoint)
    model_class, args_class = _classes(checkpoint, config := arguments(checkpoint.config))
    module = model_class(args_class.from_dict(config))
    module.set_dtype(dtype)
    module.eval()
    _correct(module, checkpoint)
    return module


def blank_module(checkpoint: Checkpoint) -> seam.Module:
    """Build it so, with weights of the types that the config states."""
    stated = checkpoint.text_config | checkpoint.config
    dtype = DTYPES.get(stated.get("dtype") or stated.get("torch_dtype", ""), mx.bfloat16)
    module = bare_module(checkpoint, dtype)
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


def _classes(checkpoint: Checkpoint, config: Config) -> tuple[type, Any]:
    """Return the classes of the model and of its arguments."""
    family = config["model_type"]
    if family in smolvlm.TYPES:
        return smolvlm.Model, smolvlm.Args
    try:
        model_class, args_class = utils._get_classes(config)
    except ValueError as error:
        raise LoadError(
            f"cannot serve {checkpoint.name}: mlx-lm has no family {family!r}."
            " `quickset models` lists some that it has"
        ) from error
    fields = inspect.signature(args_class).parameters.values()
    lacking = [f.name for f in fields if f.default is f.empty and f.name not in config]
    if lacking and args_class.from_dict.__func__ is BaseModelArgs.from_dict.__func__:
        raise LoadError(
            f"cannot serve {checkpoint.name}: its config lacks {', '.join(lacking[:4])}, which"
            f" mlx-lm needs for {family}. Use it as its makers published it, or from mlx-community"
        )
    return model_class, args_class


def _fitting(checkpoint: Checkpoint, config: Config) -> tuple[Callable[..., seam.Module], Any]:
    """Return the same, with a model that takes the tensors as transformers saves them."""
    model_class, args_class = _classes(checkpoint, config)

    def build(args: Any) -> seam.Module:
        model, family = model_class(args), family_of(checkpoint.config)
        stock = getattr(model, "sanitize", dict)
        model.sanitize = partial(fit_weights, model, stock, family, config)
        return model

    return build, args_class


def _correct(module: seam.Module, checkpoint: Checkpoint) -> None:
    """Make it compute what transformers does."""
    module.__dict__.pop("sanitize", None)  # it refers to the module, which would delay its release
    settings = text_settings(checkpoint.config)
    if correction := CORRECTIONS.get(settings.get("model_type", "")):
        correction(module, settings)
    install_ropes(module, settings)
    install_windows(module, settings, checkpoint.context)
