"""A model's dimensions, which decide how much memory a pass takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from . import metadata


@dataclass(frozen=True)
class Shape:
    """A dimension that the config leaves out has a usual value."""

    context: int
    vocab: int
    layers: int
    width: int
    inner: int  # of all the MLPs or experts that a row meets in one layer
    heads: int
    kv_heads: int
    head_dim: int
    has_softcap: bool
    itemsize: int  # of an activation

    @classmethod
    def of(cls, config: Mapping[str, Any], context: int, vocab: int, itemsize: int) -> "Shape":
        size = partial(metadata.size, config)
        width, heads, experts = size("width") or 4096, size("heads") or 32, size("experts") or 1
        inner = size("inner") or 4 * width
        return cls(
            context,
            vocab,
            size("layers") or 32,
            width,
            experts * (inner + (width if experts > 1 else 0)),
            heads,
            size("kv_heads") or heads,
            size("head_dim") or width // heads,
            bool(config.get("attn_logit_softcapping")),
            itemsize,
        )
