"""Turns images into rows of embeddings, with mlx-vlm's towers and processors.

mlx-vlm is optional and slow to import, so nothing here imports it before the first image.
"""

import logging
from importlib.util import find_spec

from ..checkpoints.checkpoint import Checkpoint
from ..errors import LoadError
from .families import FAMILIES
from .family import Family
from .placement import Placement
from .tower import VisionTower

log = logging.getLogger(__name__)


def image_format(checkpoint: Checkpoint) -> Family | None:
    """Return how a model takes images, if it does. Conversions often drop the tower's weights."""
    kind = FAMILIES.get(checkpoint.config.get("model_type", ""))
    if not kind or not checkpoint.config.get("vision_config"):
        return None
    try:
        with checkpoint.reading("vision tower"):
            family = kind(checkpoint)
            if not (family.weight_bytes and family.settings and family.token):
                return None
    except LoadError as error:
        log.warning("Taking no images: %s", error)
        return None
    if not find_spec("mlx_vlm"):
        log.info("%s could take images with the extra quickset[vision]", checkpoint.name)
        return None
    return family
