"""The one place that knows mlx-lm's models."""

from .checkpoint import Checkpoint
from .interface import Cache, Model, Resumable, Segment
from .loading import load_model

__all__ = ["Cache", "Checkpoint", "Model", "Resumable", "Segment", "load_model"]
