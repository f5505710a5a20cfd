"""Builds mlx-vlm's model, and reads only the weights of its tower."""

import copy
import importlib
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..checkpoints.checkpoint import plain_path
from ..checkpoints.locating import WEIGHTS
from ..models.seam import Module
from .family import Family, is_of_tower

UNUSED = "language_model", "audio_tower", "embed_audio"


def lazy_tower(family: Family) -> Module:
    from mlx_vlm.utils import update_module_configs

    config = _as_published(copy.deepcopy(family.config))
    classes = importlib.import_module(f"mlx_vlm.models.{config['model_type']}")
    parts = classes.ModelConfig.from_dict(config)
    model = classes.Model(update_module_configs(parts, classes, config, ["text", "vision"]))
    weights: dict[str, Any] = {}
    with plain_path(family.checkpoint.path) as folder:
        for path in folder.glob(WEIGHTS):
            stored: Any = mx.load(str(path))
            weights |= {family.renamed(name): stored[name] for name in filter(is_of_tower, stored)}
    weights = model.sanitize(weights) if hasattr(model, "sanitize") else weights
    tower = model["vision_tower" if "vision_tower" in model else "vision_model"]
    weights = tower.sanitize(weights)
    for name in UNUSED:
        model.pop(name, None)
    if packing := config.get("quantization"):
        usual = {key: packing[key] for key in ("group_size", "bits", "mode") if key in packing}
        nn.quantize(
            model,
            class_predicate=lambda path, _: (
                f"{path}.scales" in weights and packing.get(path, usual)
            ),
        )
    return model.load_weights(list(weights.items())).eval()


def _as_published(config: dict[str, Any]) -> dict[str, Any]:
    """Transformers 5 saves a fine-tuned Qwen3-VL in a form that mlx-vlm refuses."""
    if config["model_type"].startswith("qwen3_vl"):
        config["vision_config"]["model_type"] = config["model_type"]
        config["text_config"].setdefault("rope_theta", 1.0)  # of the part that is dropped
    return config | {"audio_config": None}
