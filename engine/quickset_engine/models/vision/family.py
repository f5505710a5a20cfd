"""What differs between the families that can see."""

import json
import math
from abc import abstractmethod
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import mlx.core as mx
from safetensors import safe_open

from ...images import ImageFormat
from .. import metadata
from ..checkpoint import Checkpoint
from ..interface import TwoWay
from ..locating import WEIGHTS
from ..seam import Module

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

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config = checkpoint.config

    @cached_property
    def token(self) -> int:  # type: ignore[override]
        return int(self.config[self.token_key])

    @cached_property
    def tag(self) -> str:  # type: ignore[override]
        return self.spelled(self.token_key)

    @cached_property
    def weight_bytes(self) -> int:
        total = 0
        for path in self.checkpoint.folder.glob(WEIGHTS):
            with safe_open(path, "numpy") as file:
                for name in filter(is_of_tower, file.keys()):
                    weight = file.get_slice(name)
                    itemsize = 4 if weight.get_dtype().endswith("32") else 2
                    total += itemsize * math.prod(weight.get_shape())
        return total

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The image processor's. Transformers 5 saves them inside the processor's."""
        settings: dict[str, Any] = {}
        for name in "preprocessor_config.json", "processor_config.json":
            with suppress(FileNotFoundError):
                stated = json.loads((self.checkpoint.folder / name).read_bytes())
                settings |= stated.get("image_processor") or stated
        return {key: value for key, value in settings.items() if value is not None}

    def tower_bytes(self, tokens: int) -> int:
        tower = self.config["vision_config"]
        width = metadata.number(tower, "hidden_size") or 1152
        inner = metadata.number(tower, "intermediate_size") or 4 * width
        layer = tokens * self.patches_per_token * (14 * width + 3 * inner)
        depth = 1 + len(tower.get("deepstack_visual_indexes") or ())
        rows = depth * tokens * metadata.number(self.checkpoint.text_config, "hidden_size")
        return self.weight_bytes + RECENT_BYTES + 4 * (layer + (PROMPTS + 1) * rows)

    def renamed(self, name: str) -> str:
        """A stored weight's name, as mlx-vlm expects to find it."""
        return name

    def spelled(self, key: str) -> str:
        """The token that the config has under this key."""
        return str(self.checkpoint.tokenizer.convert_ids_to_tokens(self.config[key]))

    @abstractmethod
    def prepare(self, picture: "Picture") -> list[Any]:
        """The tower's input for each tile."""

    @abstractmethod
    def encode(self, model: Module, tile: Any, dtype: mx.Dtype) -> list[mx.array]:
        """[rows, width] in the place of the token embeddings, then any to add after each layer."""
