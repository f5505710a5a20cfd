"""Opens a checkpoint of either kind by its name."""

from .checkpoint import Checkpoint
from .gguf.checkpoint import GgufCheckpoint
from .locating import locate


def open_checkpoint(name: str, config_only: bool = False) -> Checkpoint:
    """Download what is missing. With `config_only`, that leaves out the weights."""
    name, path = locate(name, config_only)
    return Checkpoint(name, path) if path.is_dir() else GgufCheckpoint(name, path)
