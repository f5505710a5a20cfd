"""The families that can see. `model` is mlx-vlm's, without its language model."""

import math
import re
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import mlx.core as mx

from ..checkpoints.checkpoint import Checkpoint
from ..images import Grid
from ..models.seam import Module
from .family import Family

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

# The most for one image. Its configs allow 16,384, and the tower's time grows with the square.
QWEN_TOKENS = {"low": 256, "auto": 1280, "high": 4096}


class SmolVLM(Family):
    """SmolVLM reads square tiles, row by row, and then the whole picture as one more."""

    low_detail: ClassVar = {"do_image_splitting": False}

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        tower, scale = self.config["vision_config"], self.config.get("scale_factor", 2)
        self._side = tower.get("image_size", 224) // tower.get("patch_size", 32) // scale
        self.patches_per_token = scale**2

    @cached_property
    def _processor(self) -> Any:
        from transformers.models.idefics3 import image_processing_pil_idefics3 as processing

        return processing.Idefics3ImageProcessorPil.from_dict(self.settings)

    def grids(self, size: Grid) -> list[Grid]:
        return [(self._side, self._side)] * (math.prod(self._cuts(size)) + 1)

    def placeholders(self, size: Grid) -> str:
        from mlx_vlm.models.idefics3.processing_idefics3 import get_image_prompt_string

        tags = "<fake_token_around_image>", self.tag, "<global-img>"
        return str(get_image_prompt_string(*self._cuts(size), self._side**2, *tags))

    def prepare(self, picture: "Picture") -> list[Any]:
        return list(self._processor([[picture]], do_pad=False)["pixel_values"][0])

    def encode(self, model: Module, tile: Any, dtype: mx.Dtype) -> list[mx.array]:
        hidden, *_ = model.vision_model(mx.array(tile.transpose(1, 2, 0)[None], dtype))
        return [model.connector(hidden)[0]]

    def _cuts(self, size: Grid) -> Grid:
        if not self._processor.do_image_splitting:
            return 0, 0
        _, rows, columns = self._processor.get_number_of_image_patches(*size)
        return rows, columns


class Qwen(Family):
    """Qwen reads one tile in the picture's own shape, with positions in two dimensions."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        text = checkpoint.text_config
        rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
        self.sections = tuple(rope.get("mrope_section", (11, 11, 10)))
        self._merge = self.config["vision_config"].get("spatial_merge_size", 2)
        self.patches_per_token = self._merge**2

    @cached_property
    def frame(self) -> str:  # type: ignore[override]
        return self.spelled("vision_start_token_id") + "{}" + self.spelled("vision_end_token_id")

    @cached_property
    def _processor(self) -> Any:
        from mlx_vlm.models.qwen3_vl.processing_qwen3_vl import Qwen3VLImageProcessor

        processor = Qwen3VLImageProcessor(**self.settings)
        most = QWEN_TOKENS[self.detail] * (processor.patch_size * self._merge) ** 2
        processor.max_pixels = min(processor.max_pixels, most)
        return processor

    def grids(self, size: Grid) -> list[Grid]:
        side = self._processor.patch_size * self._merge
        height, width = self._processor._resolved_size(*size, side)
        return [(height // side, width // side)]

    def placeholders(self, size: Grid) -> str:
        return self.tag * math.prod(self.grids(size)[0])

    def prepare(self, picture: "Picture") -> list[Any]:
        return [self._processor([picture])]

    def encode(self, model: Module, tile: Any, dtype: mx.Dtype) -> list[mx.array]:
        patches, grid = mx.array(tile["pixel_values"], dtype), mx.array(tile["image_grid_thw"])
        rows, deep_stack = model.vision_tower(patches, grid)
        return [rows, *deep_stack]


class Gemma3(Family):
    """Gemma 3 reads one square tile."""

    token_key, two_way = "image_token_index", "all"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        tower = self.config["vision_config"]
        self._side = math.isqrt(self.config.get("mm_tokens_per_image", 256))
        patches = tower.get("image_size", 224) // tower.get("patch_size", 16)
        self.patches_per_token = (patches // self._side) ** 2

    @cached_property
    def tag(self) -> str:  # type: ignore[override]
        return self.spelled("boi_token_index")

    @cached_property
    def _processor(self) -> Any:
        from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

        return Gemma3ImageProcessorPil.from_dict(self.settings | {"do_pan_and_scan": False})

    def renamed(self, name: str) -> str:
        """Transformers 5 saves the tower's weights with one level fewer in their names."""
        return re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name)

    def grids(self, size: Grid) -> list[Grid]:
        return [(self._side, self._side)]

    def placeholders(self, size: Grid) -> str:
        rows = self.spelled(self.token_key) * self._side**2
        return f"\n\n{self.tag}{rows}{self.spelled('eoi_token_index')}\n\n"

    def prepare(self, picture: "Picture") -> list[Any]:
        return list(self._processor([picture])["pixel_values"])

    def encode(self, model: Module, tile: Any, dtype: mx.Dtype) -> list[mx.array]:
        hidden, *_ = model.vision_tower(mx.array(tile.transpose(1, 2, 0)[None], dtype))
        rows = model.multi_modal_projector(hidden)[0]
        # The language model scales all its input, but only the tokens are meant to be.
        return [rows / mx.array(rows.shape[-1] ** 0.5, mx.bfloat16).astype(rows.dtype)]


class Gemma4(Family):
    """Gemma 4 reads one tile in the picture's own shape."""

    low_detail: ClassVar = {"max_soft_tokens": 70}

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        if checkpoint.text_config.get("use_bidirectional_attention") == "vision":
            self.two_way = "sliding"
        self._pool = self.config["vision_config"].get("pooling_kernel_size", 3)
        self.patches_per_token = self._pool**2

    @cached_property
    def _processor(self) -> Any:
        from mlx_vlm.models.gemma4.processing_gemma4 import Gemma4ImageProcessor

        return Gemma4ImageProcessor(**self.settings)

    def grids(self, size: Grid) -> list[Grid]:
        from mlx_vlm.models.gemma4.processing_gemma4 import get_aspect_ratio_preserving_size

        patch, most = self._processor.patch_size, self._processor.max_soft_tokens * self._pool**2
        height, width = get_aspect_ratio_preserving_size(*size, patch, most, self._pool)
        return [(height // (patch * self._pool), width // (patch * self._pool))]

    def placeholders(self, size: Grid) -> str:
        rows = self.tag * math.prod(self.grids(size)[0])
        return self.spelled("boi_token_id") + rows + self.spelled("eoi_token_id")

    def prepare(self, picture: "Picture") -> list[Any]:
        return list(self._processor([picture])[0]["pixel_values"])

    def encode(self, model: Module, tile: Any, dtype: mx.Dtype) -> list[mx.array]:
        rows = model.embed_vision(model.vision_tower(mx.array(tile[None])))[0]
        return [rows / rows.shape[-1] ** 0.5]  # as in Gemma 3


FAMILIES: dict[str, type[Family]] = {
    "idefics3": SmolVLM,
    "smolvlm": SmolVLM,
    "qwen3_vl": Qwen,
    "qwen3_vl_moe": Qwen,
    "qwen3_5": Qwen,
    "qwen3_5_moe": Qwen,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
}
