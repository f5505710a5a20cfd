"""Finds a model on disk or on the Hugging Face Hub, and reads it with mlx-lm."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from mlx_lm import utils

from ..errors import LoadError, one_line
from .catalog import repository

log = logging.getLogger(__name__)

FILES = ["*.json", "model*.safetensors", "*.model", "*.tiktoken", "*.txt", "*.jinja"]
GROUP_SIZE = 64
CONTEXT_KEYS = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length"
DEFAULT_CONTEXT = 32768  # for configs that state none


class Checkpoint:
    """A folder with a config, weights and a tokenizer. Code in it is never run."""

    def __init__(self, name: str) -> None:
        self.name = name = name if Path(name).is_dir() else repository(name)
        self.folder = _locate(name)
        if not (self.folder / "config.json").is_file():
            raise LoadError(f"{name} is not a model: it has no config.json")
        with self.reading("config.json"):
            self.config: dict[str, Any] = utils.load_config(self.folder)
            self.text_config: dict[str, Any] = self.config.get("text_config") or self.config
        self._quantize_to: int | None = None

    @property
    def context(self) -> int:
        return int(next(filter(None, map(self.text_config.get, CONTEXT_KEYS)), DEFAULT_CONTEXT))

    @property
    def vocab(self) -> int:
        """The width of the logits, which is often padded beyond the tokenizer's size."""
        return int(self.text_config.get("vocab_size") or len(self.tokenizer))

    @property
    def bits(self) -> int | None:
        """Per weight, if they are quantised or will be."""
        stored = self.config.get("quantization") or self.config.get("quantization_config")
        return stored.get("bits", 4) if stored else self._quantize_to

    @property
    def weight_bytes(self) -> int:
        """At least so many, once loaded."""
        stored = sum(path.stat().st_size for path in self.folder.glob("model*.safetensors"))
        return stored * self._quantize_to // 32 if self._quantize_to else stored

    def quantize(self, bits: int) -> None:
        """Have the weights quantised as they are read, as `mlx_lm.convert` would store them."""
        if self.bits is None:
            self._quantize_to = bits
        elif self.bits != bits:
            raise LoadError(f"{self.name} is quantised to {self.bits} bits already, not {bits}")

    @cached_property
    def tokenizer(self) -> Any:
        with self.reading("tokenizer"):
            options = {"trust_remote_code": False}
            return utils.load_tokenizer(self.folder, options, self.config.get("eos_token_id"))

    def lazy_model(self) -> Any:
        model, config = utils.load_model(self.folder, lazy=True)
        if self._quantize_to:
            log.info("Quantising %s to %d bits", self.name, self._quantize_to)
            with redirect_stdout(None):
                utils.quantize_model(model, config, GROUP_SIZE, self._quantize_to)
        return model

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
