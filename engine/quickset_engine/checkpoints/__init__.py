"""Finds, downloads and reads checkpoints. Nothing here builds a model."""

from .adapter import AdapterCheckpoint
from .checkpoint import Checkpoint
from .gguf.checkpoint import GgufCheckpoint
from .opening import IsAdapter, open_adapter, open_checkpoint
