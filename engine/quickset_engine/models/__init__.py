"""The one place that knows mlx-lm's models."""

from ..errors import LoadError
from ..ops import Ops
from .checkpoint import Checkpoint
from .interface import Cache, Model, Segment
from .tree_model import TreeModel

__all__ = ["Cache", "Checkpoint", "Model", "Segment", "load_model"]

FAMILIES = ("llama", "qwen2", "qwen3")


def load_model(checkpoint: Checkpoint, ops: Ops) -> Model:
    if (family := checkpoint.config.get("model_type")) not in FAMILIES:
        raise LoadError(f"{checkpoint.name} is a {family} model; Quickset serves {FAMILIES}")
    with checkpoint.reading("weights"):
        return TreeModel(checkpoint.lazy_model(), ops)
