"""Gives each layer the sliding window that transformers would, where mlx-lm's family has another."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache

from ..checkpoints.reading import Config
from . import seam

NEVER_SLIDE = ("qwen3_vl_moe_text",)  # it has the key, but its code in transformers ignores it


def install_windows(model: seam.Module, settings: Config, context: int) -> None:
    if "sliding_window" not in settings or settings["model_type"] in NEVER_SLIDE:
        return
    caches = make_prompt_cache(model)
    if any(type(cache) not in (KVCache, RotatingKVCache) for cache in caches):
        return
    kinds = settings.get("layer_types") or ["sliding_attention"] * len(caches)
    windows = [settings["sliding_window"] if k == "sliding_attention" else None for k in kinds]
    windows = windows[: len(caches)]  # later layers read an earlier layer's cache
    present = [getattr(cache, "max_size", None) for cache in caches]
    if all(
        min(a or context, context) == min(b or context, context)
        for a, b in zip(present, windows, strict=True)
    ):
        return
    seam.override(
        model, make_cache=lambda _: [RotatingKVCache(w) if w else KVCache() for w in windows]
    )
    for layer, window in zip(model.layers, windows, strict=True):
        seam.wrap(layer, "__call__", partial(_with_own_mask, window))


def _with_own_mask(
    window: int | None, layer: Callable[..., Any], x: mx.array, *args: Any, **kw: Any
) -> Any:
    """The family's code makes one mask for many layers. A layer's last arguments are mask and cache."""
    *others, shared, cache = *args, *kw.values()
    mask = create_attention_mask(x, cache, window, return_array=isinstance(shared, mx.array))
    return layer(x, *others, mask, cache)
