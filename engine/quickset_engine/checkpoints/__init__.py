"""Finds, downloads and reads checkpoints. Nothing here builds a model."""

from .checkpoint import Checkpoint
from .gguf.checkpoint import GgufCheckpoint
from .opening import open_checkpoint
