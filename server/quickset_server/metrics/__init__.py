"""What /metrics shows."""

from .models import LanguageMetrics, ModelMetrics
from .server import Metrics

__all__ = ["LanguageMetrics", "Metrics", "ModelMetrics"]
