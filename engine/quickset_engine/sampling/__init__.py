"""From a row's logits to a token, and from tokens to text and a finish reason."""

from .settings import Sampling
