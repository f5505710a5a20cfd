"""The interface of the families that can see."""

import hashlib
import json
import math
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, ClassVar, Self

import mlx.core as mx
from safetensors import safe_open

from ..backends import Traits
from ..checkpoints import metadata
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.weights import weight_files
from ..images import Detail, Grid, ImageFormat
from ..models.interface import TwoWay
from ..models.seam import Module

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

TOWERS = {"vision_tower", "vision_model", "visual"}  # in the names of weights
TOWERS |= {"connector", "multi_modal_projector", "embed_vision"}
RECENT_BYTES = 32 << 20  # of embeddings, for an image that comes again behind another text
PROMPTS = 2  # that take turns at prefill


def is_of_tower(name: str) -> bool:
    return not TOWERS.isdisjoint(name.split("."))


class Family(ImageFormat):
    token_key = "image_token_id"  # in the config
    # The kinds of layer in which a tile's rows also see the later ones.
    two_way: TwoWay | None = None
    # For positions on three axes: how many of RoPE's frequencies go by time, row and column.
    sections: tuple[int, ...] = ()
    patches_per_token: int
    low_detail: ClassVar[dict[str, Any]] = {}  # changes to the processor's settings

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.detail: Detail = "auto"
        self._by_detail: dict[Detail, Self] = {}
        self.checkpoint = checkpoint
        self.config = checkpoint.config

    def at(self, detail: Detail) -> Self:
        if detail != self.detail and detail not in self._by_detail:
            other = type(self)(self.checkpoint)
            other.detail = detail
            self._by_detail[detail] = other
        return self._by_detail.get(detail, self)

    @cached_property
    def token(self) -> int:  # type: ignore[override]
        return int(self.config[self.token_key])

    @cached_property
    def tag(self) -> str:  # type: ignore[override]
        return self.spelled(self.token_key)

    @cached_property
    def weight_bytes(self) -> int:
        total = 0
        for path in weight_files(self.checkpoint.path):
            with safe_open(path, "numpy") as file:
                for name in filter(is_of_tower, file.keys()):
                    weight = file.get_slice(name)
                    itemsize = 4 if weight.get_dtype().endswith("32") else 2
                    total += itemsize * math.prod(weight.get_shape())
        return total

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The image processor's settings. Transformers 5 saves them inside the processor's."""
        settings: dict[str, Any] = {}
        for name in "preprocessor_config.json", "processor_config.json":
            with suppress(FileNotFoundError):
                stated = json.loads((self.checkpoint.path / name).read_bytes())
                settings |= stated.get("image_processor") or stated
        settings |= self.low_detail if self.detail == "low" else {}
        return {key: value for key, value in settings.items() if value is not None}

    @cached_property
    def fingerprint(self) -> bytes:
        """A digest of what lies between a file and the tower, which the disk cache outlives."""
        versions = [version(name) for name in ("mlx-vlm", "pillow", "transformers")]
        return hashlib.sha256(
            json.dumps([versions, self.settings], sort_keys=True).encode()
        ).digest()

    def tower_bytes(self, grids: Sequence[Grid], traits: Traits) -> int:
        """Return the bytes of the tower's weights, and of its buffers for the largest tile."""
        if not grids:
            return 0
        tower, tokens = self.config["vision_config"], max(map(math.prod, grids))
        width, patches = metadata.size(tower, "width") or 1152, tokens * self.patches_per_token
        floats = patches * (14 * width + 3 * (metadata.size(tower, "inner") or 4 * width))
        if not (traits.fused_attention or traits.fused_dims):
            floats += 2 * (metadata.size(tower, "heads") or 16) * patches**2
        depth = 1 + len(tower.get("deepstack_visual_indexes") or ())
        rows = depth * tokens * metadata.size(self.checkpoint.text_config, "width")
        return self.weight_bytes + RECENT_BYTES + 4 * (floats + (PROMPTS + 1) * rows)

    def renamed(self, name: str) -> str:
        """Return a stored weight's name, as mlx-vlm expects to find it."""
        return name

    def spelled(self, key: str) -> str:
        """Return the token that the config has under this key."""
        return str(self.checkpoint.tokenizer.convert_ids_to_tokens(self.config[key]))

    @abstractmethod
    def prepare(self, picture: "Picture") -> list[Any]:
        """Return the tower's input for each tile."""

    @abstractmethod
    def encode(self, model: Module, tile: Any, dtype: mx.Dtype) -> list[mx.array]:
        """Return [rows, width] to replace the token embeddings, then any to add after layers."""
