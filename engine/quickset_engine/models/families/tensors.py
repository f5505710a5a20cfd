"""The tensors that transformers saves with other names or shapes than mlx-lm expects."""

import re

import mlx.core as mx
import mlx.nn as nn

from ..seam import Module

Weights = dict[str, mx.array]

HEAD_INSIDE = {r"^lm_head\.": "language_model.lm_head."}
TEXT_INSIDE = {r"^model\.(language_model\.)?": "language_model.model."} | HEAD_INSIDE
GRANITE = {
    r"router\.weight$": "router.layer.weight",
    r"experts\.gate_up_proj$": "input_linear.weight",
    r"experts\.down_proj$": "output_linear.weight",
}
# For each `model_type`, patterns and their replacements. MLX's conversions match none of them.
NAMES = {
    "gemma3n_text": {r"^model\.(?!language_model)": "model.language_model."},
    "gemma4": HEAD_INSIDE,
    "gemma4_unified": HEAD_INSIDE,
    "gpt2": {r"^transformer\.": ""},
    "granitemoe": GRANITE,
    "granitemoehybrid": GRANITE,
    "kimi_k25": {
        r"^model\.(?=mm_projector|vision_tower)": "",
        r"(?<=model\.)blocks\.": "layers.",
    }
    | TEXT_INSIDE,
    "laguna": {r"shared_experts\.": "shared_expert."},
    "llama4_text": TEXT_INSIDE,
    "muse_glimmer": {r"^model\.(?=vision)": ""},
    "nanochat": {
        r"^model\.embed_tokens": "transformer.wte",
        r"^model\.layers": "transformer.h",
        r"self_attn\.([qkv])_proj": r"attn.c_\1",
        r"self_attn\.o_proj": "attn.c_proj",
        "fc1": "c_fc",
        "fc2": "c_proj",
    },
    "nemotron_h": {
        r"^model\.": "backbone.",
        r"experts\.up_proj$": "switch_mlp.fc1.weight",
        r"experts\.down_proj$": "switch_mlp.fc2.weight",
    },
    "olmo_hybrid": {
        "attention_layer_norm": "input_layernorm",
        "feedforward_layer_norm": "post_attention_layernorm",
    },
    "phimoe": {r"mlp\.router\.": "mlp.gate."},
    "qwen3_5_moe_text": TEXT_INSIDE,
    "qwen3_5_text": TEXT_INSIDE,
}


def restated(family: str, model: Module, weights: Weights) -> Weights:
    """Return the tensors as the family's own `sanitize` takes them."""
    for pattern, replacement in NAMES.get(family, {}).items():
        weights = {re.sub(pattern, replacement, name): tensor for name, tensor in weights.items()}
    return LAYOUTS[family](model, weights) if family in LAYOUTS else weights


def _ernie(model: Module, weights: Weights) -> Weights:
    """mlx-lm drops the bias by which experts are chosen, so it goes under another name."""
    for index, layer in enumerate(model.layers):
        mlp = f"model.layers.{index}.mlp"
        for owner in "moe_statics", "gate.moe_statics":
            if (bias := weights.pop(f"{mlp}.{owner}.e_score_correction_bias", None)) is not None:
                layer.mlp.choice_bias = weights[f"{mlp}.choice_bias"] = bias.flatten()
    return weights


def _gemma3n(model: Module, weights: Weights) -> Weights:
    """A layer that reads an earlier one's keys and values is saved without projections for them."""
    for index, layer in enumerate(model.layers):
        is_stored = f"model.language_model.layers.{index}.self_attn.k_proj.weight" in weights
        if layer.self_attn.is_kv_shared_layer and not is_stored:
            for name in "k_proj", "v_proj", "k_norm":
                layer.self_attn.pop(name)
    return weights


def _gemma4(model: Module, weights: Weights) -> Weights:
    """The libraries' defaults for `use_double_wide_mlp` differ, so the tensors decide."""
    width = model.args.hidden_size
    for index, layer in enumerate(model.layers):
        if (up := weights.get(f"model.layers.{index}.mlp.up_proj.weight")) is not None:
            layer.mlp.gate_proj, layer.mlp.up_proj = (
                nn.Linear(width, len(up), False) for _ in range(2)
            )
            layer.mlp.down_proj = nn.Linear(len(up), width, False)
    return weights


def _gpt_oss(_model: Module, weights: Weights) -> Weights:
    """Unquantised experts are stored as [experts, inputs, outputs]."""
    for name in _fused_experts(weights):
        weights[f"{name}.weight"] = weights.pop(name).swapaxes(1, 2)
    return weights


def _qwen3_next(_model: Module, weights: Weights) -> Weights:
    """Its `sanitize` takes a checkpoint for converted unless each expert has tensors of its own."""
    for name in _fused_experts(weights):
        experts, _, kind = name.rpartition(".")
        parts = kind.split("_")[:-1]
        for part, tensors in zip(parts, mx.split(weights.pop(name), len(parts), 1), strict=True):
            weights |= {f"{experts}.{i}.{part}_proj.weight": t for i, t in enumerate(tensors)}
    return weights


def _qwen3_vl_moe(model: Module, weights: Weights) -> Weights:
    """Its experts were published as [experts, inputs, outputs], and are saved transposed."""
    args = model.language_model.args
    for name in _fused_experts(weights):
        outputs = args.hidden_size if "down" in name else 2 * args.moe_intermediate_size
        if weights[name].shape[1] == outputs:
            weights[name] = weights[name].swapaxes(1, 2)
    return weights


def _fused_experts(weights: Weights) -> list[str]:
    return [
        name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
    ]


LAYOUTS = {
    "ernie4_5_moe": _ernie,
    "gemma3n": _gemma3n,
    "gemma3n_text": _gemma3n,
    "gemma4_text": _gemma4,
    "gpt_oss": _gpt_oss,
    "qwen3_next": _qwen3_next,
    "qwen3_vl_moe": _qwen3_vl_moe,
}
