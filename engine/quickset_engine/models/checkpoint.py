"""Reads a model's folder with mlx-lm."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mlx_lm import utils

from ..errors import LoadError, one_line
from ..grammar import Vocabulary
from . import metadata, smolvlm
from .locating import WEIGHTS, locate

GROUP_SIZE = 64


class Checkpoint:
    """A folder with a config, weights and a tokenizer. Code in it is never run."""

    def __init__(self, name: str, config_only: bool = False) -> None:
        """With `config_only`, nothing else is fetched or has to be there."""
        self.name, self.folder = locate(name, config_only)
        with self.reading("config.json"):
            self.config: dict[str, Any] = utils.load_config(self.folder)
            self.text_config: dict[str, Any] = self.config.get("text_config") or self.config
        self._quantize_to: int | None = None

    @property
    def context(self) -> int:
        return metadata.context(self.config)

    @property
    def vocab(self) -> int:
        """The width of the logits, which is often padded beyond the tokenizer's size."""
        return int(self.text_config.get("vocab_size") or len(self.tokenizer))

    @property
    def bits(self) -> int | None:
        """Per weight, if they are quantised or will be."""
        config = self.text_config | self.config
        stored = config.get("quantization") or config.get("quantization_config")
        return stored.get("bits", 4) if stored else self._quantize_to

    @property
    def weight_bytes(self) -> int:
        """At least so many, once loaded."""
        stored = sum(path.stat().st_size for path in self.folder.glob(WEIGHTS))
        return stored * self._quantize_to // 32 if self._quantize_to else stored

    def quantize(self, bits: int) -> None:
        """Have the weights quantised as they are read, as `mlx_lm.convert` would store them."""
        if self.bits in (None, self._quantize_to):
            self._quantize_to = bits
        elif self.bits != bits:
            raise LoadError(f"{self.name} is quantised to {self.bits} bits already, not {bits}")

    @cached_property
    def tokenizer(self) -> Any:
        with self.reading("tokenizer"), plain_path(self.folder) as folder:
            options = {"trust_remote_code": False}
            return utils.load_tokenizer(folder, options, metadata.eos_tokens(folder))

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.vocab)

    def lazy_model(self, classes: tuple[type, type] | None = None, **changes: Any) -> Any:
        """`classes` are a model and its arguments in the place of mlx-lm's own."""
        own = {"get_model_classes": lambda config: classes or smolvlm.classes(config)}
        with plain_path(self.folder) as folder:
            changes = metadata.rope_settings(self.config) | changes
            model, config = utils.load_model(folder, lazy=True, model_config=changes, **own)
        if self._quantize_to:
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


@contextmanager
def plain_path(folder: Path) -> Iterator[Path]:
    """mlx-lm takes a path for a glob pattern, and MLX takes it for UTF-8."""
    if not re.search(r"[*?[\ud800-\udfff]", str(folder)):
        yield folder
        return
    with TemporaryDirectory() as parent:
        (link := Path(parent, "model")).symlink_to(folder.resolve())
        yield link
