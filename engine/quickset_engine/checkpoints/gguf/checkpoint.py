"""A checkpoint whose config, tokenizer, template and weights all lie in a GGUF file."""

from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

from ...backends.ops.blocks import BLOCKS
from ...errors import LoadError
from ..checkpoint import Checkpoint
from ..hub import is_header_only
from . import ollama, tokenizer
from .config import config_of
from .file import part_paths, read_header

SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}


class GgufCheckpoint(Checkpoint):
    def __init__(self, name: str, path: Path) -> None:
        """`path` is the file, a split model's first part, or a manifest in Ollama's store."""
        self.name, self.path, self.quantize_to = name, path, None
        self.is_whole = not is_header_only(path)
        with self.reading("header"):
            is_ollamas = ollama.is_manifest(path)
            self._manifest = (
                ollama.read_manifest(path, name) if is_ollamas else ollama.Manifest(path)
            )
            self.metadata, self.tensors = read_header(self._manifest.weights, name)
            self.config = self.text_config = config_of(self.metadata, self.tensors, name)
        tokenizer.require_support(self.metadata, name)
        self.stops = self._manifest.stops
        if self._manifest.has_template and tokenizer.TEMPLATE not in self.metadata:
            raise LoadError(
                f"{name} has its chat template only in Ollama's own language. Take a GGUF file of"
                " the model from Hugging Face, with `quickset pull REPO:Q4_K_M`"
            )

    @property
    def files(self) -> list[Path]:
        return part_paths(self._manifest.weights)

    @cached_property
    def main_type(self) -> str:
        """The type that most of its weights have."""
        sizes = Counter[str]()
        for tensor in self.tensors.values():
            sizes[tensor.kind] += tensor.nbytes
        return sizes.most_common(1)[0][0]

    @property
    def bits(self) -> int | None:
        return BLOCKS[self.main_type].bits if self.main_type in BLOCKS else self.quantize_to

    @property
    def weight_bytes(self) -> int:
        stored = sum(tensor.nbytes for tensor in self.tensors.values())
        return stored * self.quantize_to // 32 if self.quantize_to else stored

    @property
    def generation_config(self) -> dict[str, Any]:
        stated = {ours: self.metadata.get(f"general.sampling.{k}") for k, ours in SAMPLING.items()}
        return stated | self._manifest.sampling

    @cached_property
    def tokenizer(self) -> Any:
        with self.reading("tokenizer"):
            return tokenizer.load_tokenizer(self.metadata, self._manifest.system)
