"""Restates a GGUF file's metadata as the config that transformers would have saved."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...errors import LoadError
from ..reading import Config
from .file import Metadata, Tensor

Tensors = Mapping[str, Tensor]

FULL, SLIDING = "full_attention", "sliding_attention"
KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_used_count": "num_experts_per_tok",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
# Llama 3's scaling is stored as its result, `rope_freqs`. These settings only make room for that.
STORED_ROPE = {
    "rope_type": "llama3",
    "factor": 1.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 2.0,
}
UNHONOURED = "hadamard", "deepstack", "alibi"


def config_of(metadata: Metadata, tensors: Tensors, name: str) -> Config:
    architecture = metadata.get("general.architecture")
    if metadata.get("general.type") == "adapter":
        raise LoadError(f"{name} is an adapter in GGUF. Give --adapter its PEFT or mlx-lm original")
    if architecture not in FAMILIES:
        raise LoadError(
            f"{name} has the architecture {architecture}, which Quickset does not read from GGUF."
            f" It reads {', '.join(FAMILIES)}. Use the model's safetensors"
        )
    prefix = f"{architecture}."
    own = {k.removeprefix(prefix): _plain(v) for k, v in metadata.items() if k.startswith(prefix)}
    if own.get("pooling_type") or own.get("attention.causal") is False:
        raise LoadError(f"{name} is an embedder or a reranker. Use its safetensors, not GGUF")
    if odd := [key for key in metadata if any(word in key for word in UNHONOURED)]:
        raise LoadError(f"cannot serve {name}: Quickset cannot honour its {odd[0]}")
    config = {theirs: own[ours] for ours, theirs in KEYS.items() if ours in own}
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    config |= {
        "num_hidden_layers": own["block_count"] - own.get("nextn_predict_layers", 0),
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "rope_parameters": _rope(own, tensors, config),
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }
    return config | FAMILIES[architecture](own, config)


def _plain(value: Any) -> Any:
    """A float was stored in 32 bits, so its shortest spelling is the number that was meant."""
    if isinstance(value, float):
        return float(str(np.float32(value)))
    return value.tolist() if isinstance(value, np.ndarray) else value


def _rope(own: Metadata, tensors: Tensors, config: Config) -> Config:
    rope = {"rope_type": "default", "rope_theta": own.get("rope.freq_base", 10000.0)}
    scaling = {k.removeprefix("rope.scaling."): v for k, v in own.items() if "rope.scaling." in k}
    length = scaling.get("original_context_length") or config["max_position_embeddings"] // 2
    if (share := own.get("rope.dimension_count", config["head_dim"]) / config["head_dim"]) < 1:
        rope["partial_rotary_factor"] = share
    if "rope_freqs.weight" in tensors:
        return rope | STORED_ROPE | {"original_max_position_embeddings": length}
    if "rope_factors_long.weight" in tensors:
        for side in "short", "long":
            rope[f"{side}_factor"] = tensors[f"rope_factors_{side}.weight"].values().tolist()
        rope |= {"attention_factor": scaling["attn_factor"]} if "attn_factor" in scaling else {}
        return rope | {"rope_type": "longrope", "original_max_position_embeddings": length}
    if not scaling.get("factor") or scaling.get("type") == "none":
        return rope
    rope |= {"rope_type": scaling.get("type", "linear"), "factor": scaling["factor"]}
    if multiplier := scaling.get("yarn_log_multiplier"):
        rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    yarn = {theirs: scaling[ours] for ours, theirs in YARN.items() if ours in scaling}
    return rope | yarn if rope["rope_type"] == "yarn" else rope


def _layer_types(config: Config, pattern: int | list[bool], other: str) -> list[str]:
    """`pattern` is the period of the layers with full attention, or says which are the others."""
    layers = range(config["num_hidden_layers"])
    is_other = pattern if isinstance(pattern, list) else [(i + 1) % pattern > 0 for i in layers]
    return [other if is_other[i] else FULL for i in layers]


def _llama(own: Metadata, config: Config) -> Config:
    if experts := own.get("expert_count"):
        return {"model_type": "mixtral", "num_local_experts": experts}
    return {"model_type": "llama"}


def _mistral3(own: Metadata, config: Config) -> Config:
    if not (beta := own.get("attention.temperature_scale")):
        return {"model_type": "llama"}
    rope = config["rope_parameters"] | {"llama_4_scaling_beta": beta}
    return {"model_type": "ministral3", "rope_parameters": rope}


def _experts(own: Metadata) -> Config:
    return {
        "num_experts": own["expert_count"],
        "moe_intermediate_size": own["expert_feed_forward_length"],
        "norm_topk_prob": True,
    }


def _qwen35(own: Metadata, config: Config) -> Config:
    pattern = own.get("attention.recurrent_layers") or own.get("full_attention_interval", 4)
    return {
        "model_type": "qwen3_5_text",
        "layer_types": _layer_types(config, pattern, "linear_attention"),
        "linear_conv_kernel_dim": own["ssm.conv_kernel"],
        "linear_key_head_dim": own["ssm.state_size"],
        "linear_num_key_heads": own["ssm.group_count"],
        "linear_num_value_heads": own["ssm.time_step_rank"],
        "linear_value_head_dim": own["ssm.inner_size"] // own["ssm.time_step_rank"],
        "partial_rotary_factor": config["rope_parameters"].get("partial_rotary_factor", 1.0),
    }


def _qwen35_moe(own: Metadata, config: Config) -> Config:
    shared = {"shared_expert_intermediate_size": own["expert_shared_feed_forward_length"]}
    return _qwen35(own, config) | _experts(own) | shared | {"model_type": "qwen3_5_moe_text"}


def _gemma3(own: Metadata, config: Config) -> Config:
    """The file leaves out what all Gemmas share, and that the 27B scales its queries otherwise."""
    window, is_27b = own.get("attention.sliding_window"), own["block_count"] == 62
    pattern = own.get("attention.sliding_window_pattern", 6) if window else 1
    local = own.get("rope.freq_base_swa") or own.get("rope.local.freq_base", 10000.0)
    wide = {"rope_theta": own.get("rope.freq_base") or own.get("rope.global.freq_base", 1e6)}
    narrow = config["hidden_size"] // config["num_attention_heads"]
    return {
        "model_type": "gemma3_text",
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": _layer_types(config, pattern, SLIDING),
        "query_pre_attn_scalar": narrow if is_27b else config["head_dim"],
        "rope_parameters": {
            FULL: config["rope_parameters"] | wide,
            SLIDING: {"rope_type": "default", "rope_theta": local},
        },
    }


def _phi3(own: Metadata, config: Config) -> Config:
    length = own.get("rope.scaling.original_context_length", own["context_length"])
    return {
        "model_type": "phi3",
        "original_max_position_embeddings": length,
        "sliding_window": own.get("attention.sliding_window") or None,
    }


def _gpt_oss(own: Metadata, config: Config) -> Config:
    return {
        "model_type": "gpt_oss",
        "num_local_experts": own["expert_count"],
        "sliding_window": own["attention.sliding_window"],
        "layer_types": _layer_types(
            config, own.get("attention.sliding_window_pattern", 2), SLIDING
        ),
        "rope_parameters": {"truncate": False} | config["rope_parameters"],
    }


FAMILIES: dict[str, Callable[[Metadata, Config], Config]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": lambda *_: {"model_type": "qwen2"},
    "qwen3": lambda *_: {"model_type": "qwen3"},
    "qwen3moe": lambda own, _: {"model_type": "qwen3_moe"} | _experts(own),
    "qwen35": _qwen35,
    "qwen35moe": _qwen35_moe,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "granite": lambda *_: {"model_type": "granite"},
    "granitemoe": lambda own, _: {
        "model_type": "granitemoe",
        "num_local_experts": own["expert_count"],
    },
    "smollm3": lambda *_: {"model_type": "smollm3"},
    "gpt-oss": _gpt_oss,
}
