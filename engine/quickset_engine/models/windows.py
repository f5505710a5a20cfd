"""Gives each layer the sliding window that transformers would, where mlx-lm has another."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache

from ..checkpoints.reading import Config
from . import seam

# Gemma 3n and 4 have their windows right, and Qwen3-VL's code in transformers ignores the key.
LEFT_ALONE = "gemma3n_text", "gemma4_text", "gemma4_unified_text", "qwen3_vl_moe_text"


def install_windows(model: seam.Module, settings: Config, context: int) -> None:
    """A window as long as the context counts as none, which keeps the cache trimmable."""
    if "sliding_window" not in settings or settings["model_type"] in LEFT_ALONE:
        return
    caches = make_prompt_cache(model)
    if any(type(cache) not in (KVCache, RotatingKVCache) for cache in caches):
        return
    kinds = settings.get("layer_types") or ["sliding_attention"] * len(caches)
    windows = [settings["sliding_window"] if k == "sliding_attention" else None for k in kinds]
    present = [getattr(cache, "max_size", None) for cache in caches]
    pairs = zip(windows, present, strict=True)
    if all(min(ours or context, context) == min(its or context, context) for ours, its in pairs):
        return
    seam.override(
        model, make_cache=lambda _: [RotatingKVCache(w) if w else KVCache() for w in windows]
    )
    for layer, window in zip(model.layers, windows, strict=True):
        seam.wrap(layer, "__call__", partial(_with_own_mask, window))


def _with_own_mask(
    window: int | None, layer: Callable[..., Any], x: mx.array, *args: Any, **kw: Any
) -> Any:
    """Replace the mask that many layers share. It and the cache are a layer's last arguments."""
    *others, shared, cache = *args, *kw.values()
    mask = create_attention_mask(x, cache, window, return_array=isinstance(shared, mx.array))
    return layer(x, *others, mask, cache)
