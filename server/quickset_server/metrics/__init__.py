"""What /metrics shows."""

from .server import Metrics
