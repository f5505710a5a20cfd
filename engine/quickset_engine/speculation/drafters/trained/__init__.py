"""Drafters that were trained for one target, and read its hidden states."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Literal

import mlx.core as mx

from ....backends import Backend
from ....cache.kv import KeyValues
from ....checkpoints import Checkpoint, metadata
from ....checkpoints.shape import Shape
from ....errors import LoadError
from ....models import Model, seam
from ....models.tree_model import EMBEDDING, TreeModel
from ..interface import Drafter
from . import assistant, block, eagle, mtp
from .config import BlockConfig, Settings
from .context import aux_footprint
from .eagle import EagleConfig
from .weights import quantize, read_tensors

Kind = Literal["assistant", "eagle", "block", "mtp"]


def has_mtp_head(checkpoint: Checkpoint) -> bool:
    """Whether a Qwen3.5 model has kept its own head."""
    is_qwen = str(checkpoint.config.get("model_type")).startswith("qwen3_5")
    if not (is_qwen and checkpoint.text_config.get("mtp_num_hidden_layers")):
        return False
    with checkpoint.reading("weights"):
        return bool(mtp.embedded_head(read_tensors(checkpoint.path)))


def kind_of(draft: Checkpoint, target: Checkpoint) -> Kind | None:
    """Tell a trained drafter's kind from its config. An ordinary model has none."""
    if draft.config.get("model_type") in assistant.MODEL_TYPES:
        return "assistant"
    if eagle.is_eagle(draft.config):
        return "eagle"
    if Settings(draft.config).aux_layers:
        return "block"
    # A smaller sibling has an MTP head too, but that was trained for the sibling's hidden states.
    keys = "hidden_size", "num_hidden_layers"
    is_twin = all(draft.text_config.get(key) == target.text_config.get(key) for key in keys)
    is_head = draft.config.get("model_type") == "qwen3_5_mtp"
    return "mtp" if is_head or (is_twin and has_mtp_head(draft)) else None


def estimate(
    kind: Kind, draft: Checkpoint, target: Checkpoint, dtype: mx.Dtype, bits: int | None
) -> tuple[int, Callable[[int, int], int]]:
    """Return the bytes of its weights and its footprint, from a module that is never evaluated."""
    module: seam.Module
    windows: Sequence[int | None]
    config = _config(kind, draft, target)
    if isinstance(config, EagleConfig):
        (module, _), windows = eagle.build(config, read_tensors(draft.path)), config.windows
    elif config:
        module, _ = block.build(config, read_tensors(draft.path))
        windows = [layer.window for layer in config.layers]
    elif kind == "mtp":
        module = mtp.Head(draft.text_config)
        windows = [None] * len(module.layers)
    else:
        module, windows = assistant.Assistant(draft.config), []
    module.set_dtype(dtype)
    if bits:
        quantize(module, bits)
    shape = Shape.of(Settings(draft.config | draft.text_config).values, 0, 0, dtype.size)
    layers = [KeyValues(window) for window in windows]
    for layer in layers:
        layer.write(0, *[mx.zeros((1, shape.kv_heads, 1, shape.head_dim), dtype)] * 2)
    row_bytes = (len(config.aux_layers) if config else 1) * shape.width * dtype.size
    return seam.weight_bytes(module), partial(aux_footprint, layers, row_bytes)


def load(
    kind: Kind,
    draft: Checkpoint,
    target: Checkpoint,
    model: Model,
    backend: Backend,
    bits: int | None,
) -> Drafter:
    if kind == "assistant":
        return assistant.load(draft, target, model, backend, bits)
    assert isinstance(model, TreeModel)
    _require_fit(draft, target, model, config := _config(kind, draft, target))
    with draft.reading("weights"):
        tensors = read_tensors(draft.path)
        if isinstance(config, EagleConfig):
            return eagle.EagleDrafter(config, tensors, model, backend, bits)
        if config:
            return block.BlockDrafter(config, tensors, model, backend, bits)
        return mtp.MtpDrafter(draft.text_config, mtp.arrange(tensors), model, backend, bits)


def _config(kind: Kind, draft: Checkpoint, target: Checkpoint) -> EagleConfig | BlockConfig | None:
    if kind == "eagle":
        return EagleConfig.read(draft.config, metadata.size(target.text_config, "layers"))
    return BlockConfig.read(draft.config) if kind == "block" else None


def _require_fit(
    draft: Checkpoint,
    target: Checkpoint,
    model: TreeModel,
    config: EagleConfig | BlockConfig | None,
) -> None:
    stated: Mapping[str, object] = config.settings.values if config else draft.text_config
    width, layers = model.embed(mx.array([0])).shape[-1], model.num_layers
    refusal = f"the drafter {draft.name} does not fit {target.name}"
    for key, actual in (
        ("hidden_size", width),
        ("target_hidden_size", width),
        ("vocab_size", target.vocab),
        ("num_target_layers", layers),
    ):
        if (stated.get(key) or actual) != actual:  # ModelOpt writes 0 for a count it lacks
            raise LoadError(f"{refusal}: its {key} is {stated[key]}, but the model has {actual}")
    for layer in config.aux_layers if config else ():
        if not EMBEDDING <= layer < layers:
            raise LoadError(
                f"{refusal}: it reads layer {layer}, but the model has 0 to {layers - 1}"
            )
