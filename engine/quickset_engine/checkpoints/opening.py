"""Opens a checkpoint of any kind by its name, and downloads what is missing."""

from ..errors import LoadError
from .adapter import AdapterCheckpoint
from .checkpoint import Checkpoint
from .gguf.checkpoint import GgufCheckpoint
from .locating import locate
from .weights import ADAPTER_CONFIG, is_adapter


class IsAdapter(LoadError):
    """A name that should be a model's is an adapter's."""


def open_checkpoint(name: str, config_only: bool = False) -> Checkpoint:
    """With `config_only`, no weights are downloaded."""
    name, path = locate(name, config_only)
    if path.is_file():
        return GgufCheckpoint(name, path)
    if is_adapter(path):
        raise IsAdapter(f"{name} is a LoRA adapter, not a whole model; see --adapter")
    return Checkpoint(name, path)


def open_adapter(name: str) -> AdapterCheckpoint:
    name, path = locate(name, config_only=True)
    if not (path / ADAPTER_CONFIG).is_file():
        raise LoadError(f"{name} is no adapter of PEFT's or mlx-lm's: it has no {ADAPTER_CONFIG}")
    return AdapterCheckpoint(name, path)
