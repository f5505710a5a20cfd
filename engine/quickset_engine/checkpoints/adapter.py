"""A LoRA adapter as PEFT or mlx-lm saves it: a pair of thin matrices for each layer it changes."""

import json
import math
import re
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
from safetensors import safe_open

from ..cache.setup import files_stamp, setup_key
from ..errors import LoadError
from .checkpoint import Checkpoint
from .weights import ADAPTER_CONFIG, ADAPTER_FILES

TENSOR = re.compile(r"(?:base_model\.model\.)?(.*)\.lora_(?:([AB])\.weight|([ab]))")
# PEFT's settings under which an adapter is more than its pairs, or needs other base weights.
UNHONOURED = re.compile(
    r"use_(?!rslora)\w+|(?!eva_|runtime_)\w+_config|modules_to_save|lora_bias|layer_replication"
    r"|alora_invocation_tokens|trainable_token_indices|target_parameters"
)
PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"


class Pair(NamedTuple):
    """A layer's output gains `scale * x @ a.T @ b.T`."""

    a: str  # the tensors' names
    b: str
    inputs: int
    rank: int
    outputs: int
    scale: float


class AdapterCheckpoint(Checkpoint):
    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path
        with self.reading(ADAPTER_CONFIG):
            self.config = json.loads((path / ADAPTER_CONFIG).read_bytes())
            self._is_peft = "lora_parameters" not in self.config and "peft_type" in self.config
            self._require_support()
        if not self.files[1:]:
            raise LoadError(f"the adapter {name} has no {' or '.join(ADAPTER_FILES)}")
        with self.reading("weights"):
            self.identity = self.current_identity()
            self.pairs = self._pairs()
        self.parameters = sum(p.rank * (p.inputs + p.outputs) for p in self.pairs.values())

    @property
    def files(self) -> list[Path]:
        own = self.path / ADAPTER_FILES[not self._is_peft]
        return [path for path in (self.path / ADAPTER_CONFIG, own) if path.is_file()]

    @property
    def base(self) -> str:
        """The model that it was trained on, as its maker named it."""
        return str(self.config.get("base_model_name_or_path") or self.config.get("model") or "")

    @cached_property
    def has_tokenizer(self) -> bool:
        """Whether it was saved with its own, whose chat template may be a new one."""
        return (self.path / "tokenizer.json").is_file()

    def current_identity(self) -> str:
        return setup_key([str(self.path.resolve()), files_stamp(self.files)])

    def read(self, dtype: mx.Dtype) -> dict[str, tuple[mx.array, mx.array]]:
        """Return each layer's a [rank, inputs] and b [outputs, rank], with the scale in b."""
        with self.reading("weights"):
            stored: Any = mx.load(str(self.files[1]), "safetensors")
            stored = {name: t if self._is_peft else t.T for name, t in stored.items()}
            pairs = {
                path: (
                    stored[a].astype(dtype),
                    (scale * stored[b].astype(mx.float32)).astype(dtype),
                )
                for path, (a, b, *_, scale) in self.pairs.items()
            }
            mx.eval(pairs)
        if self.current_identity() != self.identity:
            raise LoadError(f"the adapter {self.name} was changed while it was read. Ask again")
        return pairs

    def _require_support(self) -> None:
        config = self.config
        usual = {"peft_type": ("LORA",), "fine_tune_type": ("lora",), "bias": ("none",)}
        odd = [key for key, values in usual.items() if config.get(key, values[0]) not in values]
        if self._is_peft:
            odd += [key for key, value in config.items() if value and UNHONOURED.fullmatch(key)]
            odd += ["init_lora_weights"] * (
                config.get("init_lora_weights", True) not in PLAIN_STARTS
            )
        if odd:
            raise LoadError(
                f"cannot serve the adapter {self.name}: Quickset does not apply {odd[0]} ="
                f" {json.dumps(config[odd[0]]):.60}. Merge it into its base, and serve the result"
            )

    def _pairs(self) -> dict[str, Pair]:
        with safe_open(self.files[1], "numpy") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        halves: dict[str, dict[str, str]] = {}
        for name, shape in sorted(shapes.items()):
            if not (found := TENSOR.fullmatch(name)) or len(shape) != 2:
                problem = f"Quickset does not apply its tensor {name}"
                raise LoadError(f"cannot serve the adapter {self.name}: {problem}")
            halves.setdefault(found[1], {})[(found[2] or found[3]).lower()] = name
        pairs = {}
        for path, own in halves.items():
            sides = (shapes.get(own.get(half, ""), (0, 0)) for half in "ab")
            (rank, inputs), (outputs, other) = (s if self._is_peft else s[::-1] for s in sides)
            if rank != other:
                raise LoadError(f"the adapter {self.name} has no matching pair for {path}")
            pairs[path] = Pair(own["a"], own["b"], inputs, rank, outputs, self._scale(path, rank))
        if not pairs:
            raise LoadError(f"the adapter {self.name} has no tensors")
        return pairs

    def _scale(self, path: str, rank: int) -> float:
        if not self._is_peft:
            return float(self.config["lora_parameters"]["scale"])
        patterns = (self.config.get("alpha_pattern") or {}).items()
        own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", path))
        alpha = float(next(own, self.config["lora_alpha"]))
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
