"""The one place that knows mlx-lm's models."""

from .checkpoint import Checkpoint
from .interface import Model, Segment
from .loading import load_model

__all__ = ["Checkpoint", "Model", "Segment", "load_model"]
