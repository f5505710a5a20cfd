"""The one place that knows mlx-lm's models."""

from .interface import Model, Segment
from .load import load_model
