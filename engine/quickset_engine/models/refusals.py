"""Refuses, from its config alone, a checkpoint that would fail to load or would answer wrongly."""

import json
import re
from collections.abc import Iterator
from textwrap import shorten
from typing import Any

from ..checkpoints import Checkpoint, metadata
from ..checkpoints.reading import Config, text_settings
from ..errors import LoadError
from .families.keys import FULL
from .families.limits import LIMITS

INSTEAD = "Use the unquantised model with --quantize, or its conversion from mlx-community"
FORMATS = {"gptq": "GPTQ", "awq": "AWQ", "fp8": "FP8", "fbgemm_fp8": "FP8"}
# The families whose own code in mlx-lm unpacks each format.
BLOCK_FP8 = {"deepseek_v3", "deepseek_v32", "glm_moe_dsa", "joyai_llm_flash", "kimi_k2"}
BLOCK_FP8 |= {
    "deepseek_v41",
    "mimo_v2_flash",
    "minimax",
    "minimax_m2",
    "minimax_m3_vl",
    "ministral3",
    "mistral4",
}
PACKED = {"deepseek_v3", "joyai_llm_flash", "kimi_k2", "kimi_k25", "kimi_k3", "mistral4"}

ROPES = "default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional", "mrope"
ACTIVATION = re.compile(r"(^|_)hidden_act|^activation_function$")


def require_support(checkpoint: Checkpoint) -> None:
    config, name = checkpoint.config, checkpoint.name
    if "model_type" not in config:
        raise LoadError(f"cannot serve {name}: its config.json names no model_type")
    if form := _foreign_format(checkpoint.text_config | config):
        raise LoadError(f"cannot serve {name}: its weights are quantised with {form}. {INSTEAD}")
    if setting := next(_unhonoured(text_settings(config), checkpoint.text_config), None):
        key, value = setting[0], shorten(json.dumps(setting[1]), 60)
        raise LoadError(
            f"cannot serve {name}: Quickset cannot honour {key} = {value} in this family."
            " Run it with transformers, or choose from `quickset models`"
        )


def _foreign_format(config: Config) -> str | None:
    """Name the way in which the weights are quantised, unless mlx-lm can read it."""
    stated = config.get("quantization_config")
    if config.get("quantization"):  # MLX's own format
        return None
    if not stated:
        is_latent = config.get("model_type") == "bitnet"
        return "BitNet's method but not yet packed" if is_latent else None
    families = {config.get("model_type"), (config.get("text_config") or {}).get("model_type")}
    is_bitsandbytes = stated.get("load_in_4bit") or stated.get("load_in_8bit")
    match method := stated.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else None):
        case "bitnet" | "mxfp4" | "mxfp8":
            return None
        case "awq":
            bits, version = stated.get("bits", 4), str(stated.get("version", "gemm")).lower()
            return None if (bits, version) == (4, "gemm") else f"{bits}-bit AWQ ({version})"
        case "fp8" if families & BLOCK_FP8:
            return None
        case "fp8" if stated.get("weight_block_size"):
            return "block FP8"
        case "compressed-tensors":
            form = stated.get("format", "")
            is_read = families & PACKED and form.endswith("pack-quantized")
            return None if is_read else f"compressed-tensors ({form})"
        case "modelopt":
            algorithm = stated.get("quantization", stated).get("quant_algo")
            return (
                None
                if algorithm == "NVFP4" and "muse_spark" in families
                else f"ModelOpt ({algorithm})"
            )
    return FORMATS.get(method or "", method or "a method that its config does not name")


def _unhonoured(settings: Config, stated: Config) -> Iterator[tuple[str, Any]]:
    """Yield each setting that neither mlx-lm nor our corrections apply, with its value."""
    family, text = settings.get("model_type") or stated.get("model_type", ""), stated | settings
    usual = text_settings({"model_type": family})
    for key, value in settings.items():
        if ACTIVATION.search(key) and _curve(value) != _curve(usual.get(key)):
            yield key, value
    for key, is_honoured in LIMITS.get(family, {}).items():
        if key in text and not is_honoured(text[key], text):
            yield key, text[key]
    if (two_way := settings.get("use_bidirectional_attention")) in (True, "all"):
        yield "use_bidirectional_attention", two_way
    rope = settings.get("rope_parameters") or {}
    if (kind := metadata.rope_type(rope.get(FULL) or rope)) not in ROPES:
        yield "rope_type", kind


def _curve(activation: object) -> str:
    """GELU's approximations lie closer together than rounding does."""
    name = str(activation).replace("swish", "silu")
    return "gelu" if name.startswith("gelu") else name
