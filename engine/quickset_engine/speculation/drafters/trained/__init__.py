"""Drafters that were trained for one target, and read its hidden states."""

from collections.abc import Mapping

import mlx.core as mx

from ....backends import Backend
from ....errors import LoadError
from ....models import Checkpoint, Model
from ....models.tree_model import EMBEDDING, TreeModel
from ..interface import Drafter
from . import assistant, mtp
from .block import BlockDrafter
from .config import BlockConfig, Settings
from .context import MAX_QUEUED
from .eagle import EagleConfig, EagleDrafter, is_eagle
from .weights import read_tensors

__all__ = ["MAX_QUEUED", "has_mtp_head", "is_mtp", "load_trained"]


def has_mtp_head(checkpoint: Checkpoint) -> bool:
    """Whether a Qwen3.5 model has kept its own head."""
    is_qwen = str(checkpoint.config.get("model_type")).startswith("qwen3_5")
    if not (is_qwen and checkpoint.text_config.get("mtp_num_hidden_layers")):
        return False
    with checkpoint.reading("weights"):
        return bool(mtp.embedded_head(read_tensors(checkpoint.folder)))


def load_trained(
    draft: Checkpoint, target: Checkpoint, model: Model, backend: Backend, bits: int | None
) -> Drafter | None:
    """None if `draft` is an ordinary model."""
    if draft.config.get("model_type") in assistant.MODEL_TYPES:
        return assistant.load(draft, target, model, backend, bits)
    assert isinstance(model, TreeModel)
    config: EagleConfig | BlockConfig | None = None
    with draft.reading("config.json"):
        if is_eagle(draft.config):
            config = EagleConfig.read(draft.config, model.num_layers)
        elif Settings(draft.config).taps:
            config = BlockConfig.read(draft.config)
    if not (config or is_mtp(draft, target)):
        return None
    _require_fit(draft, target, model, config)
    with draft.reading("weights"):
        tensors = read_tensors(draft.folder)
        if isinstance(config, EagleConfig):
            return EagleDrafter(config, tensors, model, backend, bits)
        if config:
            return BlockDrafter(config, tensors, model, backend, bits)
        return mtp.MtpDrafter(draft.text_config, mtp.arrange(tensors), model, backend, bits)


def is_mtp(draft: Checkpoint, target: Checkpoint) -> bool:
    """A smaller sibling has a head too, but that was trained for the sibling's hidden states."""
    if draft.config.get("model_type") == "qwen3_5_mtp":
        return True
    keys = "hidden_size", "num_hidden_layers"
    is_twin = all(draft.text_config.get(key) == target.text_config.get(key) for key in keys)
    return is_twin and has_mtp_head(draft)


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
    for tap in config.taps if config else ():
        if not EMBEDDING <= tap < layers:
            raise LoadError(f"{refusal}: it taps layer {tap}, but the model has 0 to {layers - 1}")
