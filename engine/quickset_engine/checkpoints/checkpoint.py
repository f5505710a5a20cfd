"""A checkpoint: the config, the tokenizer and the weights' files in a model's folder."""

import codecs
import copy
import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mlx_lm import utils

from ..errors import LoadError, one_line
from ..sampling.grammar import Vocabulary
from . import metadata
from .locating import WEIGHTS, is_whole
from .weights import weight_files

log = logging.getLogger(__name__)

BYTE_ORDER_MARKS = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE


class Checkpoint:
    """A model as it is stored. Code in its folder is never run."""

    stops: Sequence[str] = ()  # strings that end every reply

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path
        self.is_whole = is_whole(path)  # its weights are here
        with self.reading("config.json"), plain_path(self.path) as folder:
            self.config: dict[str, Any] = utils.load_config(folder)
            self.text_config: dict[str, Any] = self.config.get("text_config") or self.config
        self.quantize_to: int | None = None

    def without_weights(self) -> "Checkpoint":
        """Return it as it is before its download, so that a plan goes by the config alone."""
        bare = copy.copy(self)
        bare.is_whole = False
        return bare

    @property
    def files(self) -> list[Path]:
        """The files that decide its logits."""
        patterns = "*.safetensors", "*.safetensors.index.json", "config.json"
        return sorted(path for pattern in patterns for path in self.path.glob(pattern))

    @property
    def generation_config(self) -> dict[str, Any]:
        path = self.path / "generation_config.json"
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (OSError, TypeError, ValueError) as error:
            log.warning("Ignoring the sampling in generation_config.json: %s", one_line(error))
            return {}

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
        stored = sum(path.stat().st_size for path in weight_files(self.path))
        return stored * self.quantize_to // 32 if self.quantize_to else stored

    def quantize(self, bits: int) -> None:
        """Have the weights quantised as they are read, as `mlx_lm.convert` would store them."""
        if self.bits in (None, self.quantize_to):
            self.quantize_to = bits
        elif self.bits != bits:
            raise LoadError(f"{self.name} is quantised to {self.bits} bits already, not {bits}")

    @cached_property
    def tokenizer(self) -> Any:
        with self.reading("tokenizer"), plain_path(self.path) as folder:
            options = {"trust_remote_code": False} | _processor_template(folder)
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
    """Yield a path to the checkpoint that libraries read rightly.

    It is valid UTF-8 and safe as a glob pattern, `WEIGHTS` matches the model's weights in it and
    no others, and no text file in it starts with the mark that Windows editors write.
    """
    weights = weight_files(folder)
    marked = list(filter(_is_marked, [*folder.glob("*.json"), *folder.glob("*.jinja")]))
    is_odd = re.search(r"[*?[\ud800-\udfff]", str(folder))
    if not (is_odd or marked) and set(weights) == set(folder.glob(WEIGHTS)):
        yield folder
        return
    with TemporaryDirectory() as view:
        for path in folder.iterdir():
            if path in marked:
                text = (stored := path.read_bytes()).decode(json.detect_encoding(stored))
                Path(view, path.name).write_bytes(text.encode())
            elif path.suffix != ".safetensors":
                Path(view, path.name).symlink_to(path.absolute())
        for number, path in enumerate(weights):
            Path(view, f"model-{number}.safetensors").symlink_to(path.absolute())
        yield Path(view)


def _is_marked(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(3).startswith(BYTE_ORDER_MARKS)
    return False


def _processor_template(folder: Path) -> dict[str, Any]:
    """Return the option that gives a tokenizer its processor's chat template, if it has none."""

    def stated(name: str) -> Any:
        path = folder / name
        return json.loads(path.read_bytes()).get("chat_template") if path.is_file() else None

    if (folder / "chat_template.jinja").is_file() or stated("tokenizer_config.json"):
        return {}
    template = stated("chat_template.json") or stated("processor_config.json")
    return {"chat_template": template} if template else {}
