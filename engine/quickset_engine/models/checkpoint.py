"""Finds a model on disk or on the Hugging Face Hub, and reads it with mlx-lm."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from mlx_lm import utils

from ..errors import LoadError, one_line

log = logging.getLogger(__name__)

FILES = ["*.json", "model*.safetensors", "*.model", "*.tiktoken", "*.txt", "*.jinja"]
DEFAULT_CONTEXT = 32768  # for configs that state none


class Checkpoint:
    """A folder with a config, weights and a tokenizer. Code in it is never run."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = _locate(name)
        if not (self.folder / "config.json").is_file():
            raise LoadError(f"{name} is not a model: it has no config.json")
        with self.reading("config.json"):
            self.config: dict[str, Any] = utils.load_config(self.folder)
            self.text_config: dict[str, Any] = self.config.get("text_config") or self.config

    @property
    def context(self) -> int:
        return int(self.text_config.get("max_position_embeddings") or DEFAULT_CONTEXT)

    @property
    def vocab(self) -> int:
        """The width of the logits, which is often padded beyond the tokenizer's size."""
        return int(self.text_config.get("vocab_size") or len(self.tokenizer))

    @property
    def weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.folder.glob("*.safetensors"))

    @cached_property
    def tokenizer(self) -> Any:
        with self.reading("tokenizer"):
            options = {"trust_remote_code": False}
            return utils.load_tokenizer(self.folder, options, self.config.get("eos_token_id"))

    def lazy_model(self) -> Any:
        return utils.load_model(self.folder, lazy=True)[0]

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except LoadError:
            raise
        except Exception as error:
            raise LoadError(f"cannot load the {what} of {self.name}: {one_line(error)}") from error


def _locate(name: str) -> Path:
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path
    if name.startswith(("/", ".", "~")) or path.exists():
        raise LoadError(f"{name} is not a folder")
    with suppress(Exception):  # a complete copy in the cache needs no network
        folder = Path(snapshot_download(name, allow_patterns=FILES, local_files_only=True))
        if any(folder.glob("*.safetensors")):
            return folder
    log.info("Fetching %s from Hugging Face", name)
    try:
        return Path(snapshot_download(name, allow_patterns=FILES))
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise LoadError(
            f"{name!r} is neither a folder nor a Hugging Face repository that you can read"
        ) from error
    except Exception as error:
        raise LoadError(
            f"{name} is not a folder, and cannot be downloaded: {one_line(error)}"
        ) from error
