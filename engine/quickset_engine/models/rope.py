"""Gives each layer the RoPE that transformers would, whatever mlx-lm makes of the config."""

import itertools
import math

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import rope_utils

from ..checkpoints.reading import Config
from .seam import Module, Positions


class LongRoPE(nn.Module):  # type: ignore[misc]
    """Rotates by one of two sets of frequencies. `LongRopeModel` says which, before each pass."""

    def __init__(self, dims: int, stated: Config) -> None:
        super().__init__()
        self.switch: int = stated["original_max_position_embeddings"]
        self.is_long = False
        gain = math.sqrt(1 + math.log(max(stated["factor"], 1), self.switch))
        self.short, self.long = (
            rope_utils.SuScaledRoPE(
                dims,
                stated["rope_theta"],
                long_factor=stated[f"{side}_factor"],
                long_mscale=stated.get(f"{side}_mscale") or stated.get("attention_factor", gain),
            )
            for side in ("short", "long")
        )

    def __call__(self, x: mx.array, offset: int | Positions = 0) -> Module:
        is_long = self.is_long if isinstance(offset, Positions) else offset >= self.switch
        return (self.long if is_long else self.short)(x, offset)


def switch_length(model: Module) -> int:
    """Return the length beyond which the model's LongRoPE switches, or 0 if it has none."""
    return next((rope.switch for rope in model.modules() if isinstance(rope, LongRoPE)), 0)


def install_ropes(model: Module, settings: Config) -> None:
    """mlx-lm still decides which layers rotate, which dimensions, and how those pair."""
    if not settings.get("rope_parameters"):
        return
    for index, layer in enumerate(model.layers):
        if not (stated := _parameters(settings, index)):
            continue
        for module, name in itertools.product(layer.modules(), ("rope", "rotary_emb")):
            if dims := _dims(old := module.get(name)):
                is_paired = getattr(old, "traditional", settings["model_type"] == "deepseek_v2")
                module[name] = _rope(dims, settings.get("rope_interleave", is_paired), stated)


def _parameters(settings: Config, layer: int) -> Config | None:
    """Return a layer's parameters, as transformers' code for the family reads them."""
    stated, kinds = settings["rope_parameters"], settings.get("layer_types") or ()
    own = stated.get(kinds[layer], stated) if layer < len(kinds) else stated
    if not own or own.get("alpha"):  # the latter is Hunyuan's kind, which mlx-lm has
        return None
    own = {key: value for key, value in own.items() if value is not None}
    own["truncate"] = stated.get("truncate", True)  # never from a layer type's own parameters
    if thetas := settings.get("layer_rope_theta"):
        own["rope_theta"] = thetas[layer] or own["rope_theta"]
    if length := own.get("original_max_position_embeddings"):
        own.setdefault("factor", settings["max_position_embeddings"] / length)
    if settings["model_type"] == "phimoe":  # it switches only its gain
        own["long_factor"] = own.get("short_factor")
    return own


def _dims(rope: Module) -> int:
    if rope is None:
        return 0
    return getattr(rope, "dims", 0) or 2 * len(getattr(rope, "_freqs", ()))


def _rope(dims: int, is_paired: bool, stated: Config) -> Module:
    kind = stated["rope_type"]
    if kind == "longrope":
        return LongRoPE(dims, stated)
    if kind in ("dynamic", "mrope"):  # they depart from plain RoPE beyond the context, or in images
        kind = "default"
    rope = rope_utils.initialize_rope(
        dims, stated["rope_theta"], is_paired, stated | {"type": kind}
    )
    if kind == "yarn":
        rope.mscale = stated.get("attention_factor", _yarn_gain(stated))
        if not stated["truncate"]:
            rope._freqs = _smooth_yarn(dims, stated)
    return rope


def _yarn_gain(stated: Config) -> float:
    def gain(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(stated["factor"], 1))

    mscale, all_dims = stated.get("mscale"), stated.get("mscale_all_dim")
    return gain(mscale) / gain(all_dims) if mscale and all_dims else gain(1)


def _smooth_yarn(dims: int, stated: Config) -> mx.array:
    """Return YaRN's periods, on a ramp whose ends are not rounded to whole pairs."""
    base, length = stated["rope_theta"], stated["original_max_position_embeddings"]
    first, last = (
        dims / 2 * math.log(length / (2 * math.pi * turns), base)
        for turns in (stated.get("beta_fast", 32), stated.get("beta_slow", 1))
    )
    first, last, pairs = max(first, 0), min(last, dims - 1), mx.arange(dims // 2, dtype=mx.float32)
    stretched = mx.clip((pairs - first) / (last - first or 0.001), 0, 1)
    periods: mx.array = base ** (2 * pairs / dims) / (1 - stretched + stretched / stated["factor"])
    return periods
