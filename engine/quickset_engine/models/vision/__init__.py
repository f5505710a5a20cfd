"""Turns images into rows of embeddings, with mlx-vlm's towers and processors.

mlx-vlm is optional and slow to import, so nothing here imports it before the first image.
"""

import logging
from importlib.util import find_spec

from ...errors import LoadError
from ..checkpoint import Checkpoint
from .encoder import Encoder
from .families import FAMILIES
from .family import Family
from .placement import Placement

__all__ = ["Encoder", "Family", "Placement", "image_format"]

log = logging.getLogger(__name__)


def image_format(checkpoint: Checkpoint) -> Family | None:
    """None for a model that cannot see. Conversions often keep a tower's config but drop it."""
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
