"""A checkpoint: the config, the tokenizer and the weights' files in a model's folder."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mlx_lm import utils

from ..errors import LoadError, one_line
from ..sampling.grammar import Vocabulary
from . import metadata
from .locating import WEIGHTS, is_whole, locate


class Checkpoint:
    """A model as it is stored. Code in its folder is never run."""

    def __init__(self, name: str, config_only: bool = False) -> None:
        """Open it, downloading what is missing. `config_only` needs nothing but the config."""
        self.name, self.folder = locate(name, config_only)
        self.is_whole = is_whole(self.folder)  # its weights are here
        with self.reading("config.json"):
            self.config: dict[str, Any] = utils.load_config(self.folder)
            self.text_config: dict[str, Any] = self.config.get("text_config") or self.config
        self.quantize_to: int | None = None

    @property
    def context(self) -> int:
        return metadata.context(self.config)

    @property
    def vocab(self) -> int:
        """The width of the logits, which is often padded beyond the tokenizer's size."""
        return int(self.text_config.get("vocab_size") or len(self.tokenizer))

    @property
    def bits(self) -> int | None:
        """The bits per weight, if the weights are quantised or will be."""
        config = self.text_config | self.config
        stored = config.get("quantization") or config.get("quantization_config")
        return stored.get("bits", 4) if stored else self.quantize_to

    @property
    def weight_bytes(self) -> int:
        """The least that the weights take once they are loaded."""
        stored = sum(path.stat().st_size for path in self.folder.glob(WEIGHTS))
        return stored * self.quantize_to // 32 if self.quantize_to else stored

    def quantize(self, bits: int) -> None:
        """Have the weights quantised as they are read, as `mlx_lm.convert` would store them."""
        if self.bits in (None, self.quantize_to):
            self.quantize_to = bits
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

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Turn whatever a library raises for a broken file into a `LoadError` that names it."""
        try:
            yield
        except LoadError:
            raise
        except Exception as error:
            raise LoadError(f"cannot load the {what} of {self.name}: {one_line(error)}") from error


@contextmanager
def plain_path(folder: Path) -> Iterator[Path]:
    """Yield a path to the folder that is safe as a glob pattern and is valid UTF-8."""
    if not re.search(r"[*?[\ud800-\udfff]", str(folder)):
        yield folder
        return
    with TemporaryDirectory() as parent:
        (link := Path(parent, "model")).symlink_to(folder.resolve())
        yield link
