"""Tiny random checkpoints, written to disk in the formats that real ones have."""

import copy
import importlib
import json
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.utils import quantize_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIALS = ["<|im_start|>", "<|im_end|>"]
WORDS = ["red", "Ġfo", "xĠran", "ok", "junk", "Ġthe", "Ġcat", "Ġsat"]
VOCAB = 288  # padded beyond the tokenizer's size, as in many real models
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

BASE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000.0,
    "vocab_size": VOCAB,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
}
FAMILIES = {
    "llama": {
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 4,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        }
    },
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {
        "head_dim": 24,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 512,
        },
    },
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
EXPERTS |= {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
DELTA_NET = {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "linear_num_value_heads": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "partial_rotary_factor": 0.5,
    "shared_expert_intermediate_size": 32,
}
MAMBA = {
    "num_hidden_layers": 5,
    "hybrid_override_pattern": "M*E-M",
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "ssm_state_size": 32,
    "conv_kernel": 4,
    "n_groups": 2,
    "use_conv_bias": True,
    "layer_norm_epsilon": 1e-5,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "moe_shared_expert_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.5,
} | dict.fromkeys(["attention_bias", "mamba_proj_bias", "mlp_bias", "use_bias"], False)
FAMILIES |= {
    "qwen3_moe": EXPERTS,
    "qwen3_5": DELTA_NET,
    "qwen3_5_moe": DELTA_NET | EXPERTS,
    "qwen3_next": DELTA_NET | EXPERTS,
    "nemotron_h": MAMBA | EXPERTS,
    "gemma3_text": {"sliding_window": 6, "sliding_window_pattern": 2, "query_pre_attn_scalar": 16},
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 4, "num_experts_per_tok": 2},
}
SLIDING = {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "sliding_window": 6}
SLIDING |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB}
SLIDING["layer_types"] = [f"{kind}_attention" for kind in ["sliding", "full"] * 2 + ["sliding"]]
GEMMA4 = SLIDING | {"global_head_dim": 32, "tie_word_embeddings": True}
ALT_UP = {"altup_num_inputs": 4, "altup_active_idx": 0, "altup_correct_scale": True}
ALT_UP |= {"altup_coef_clip": 120.0, "laurel_rank": 32, "rope_local_base_freq": 100.0}
ALT_UP |= {"activation_sparsity_pattern": [0.9] + [0.0] * 4, "final_logit_softcapping": 30.0}
LFM2 = {"num_hidden_layers": 3, "full_attn_idxs": [1], "conv_L_cache": 3, "norm_eps": 1e-5}
GRANITE = {"logits_scaling": 2.0, "attention_multiplier": 0.3, "embedding_multiplier": 2.0}
GRANITE |= {"residual_multiplier": 0.8, "attention_bias": False, "mlp_bias": False}
LATENT = {"kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 32, "v_head_dim": 24}
LATENT |= EXPERTS | {"n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1}
LATENT |= {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.5, "q_lora_rank": 32}
# Queries grow every 8 positions, so that trees lie across the steps.
STEPS = {"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 8, "rope_theta": 1000.0}
# Families that need more than the seam, apart from the mixers above.
ADAPTED = {
    "gemma2": {"query_pre_attn_scalar": 16, "attn_logit_softcapping": 1.5},
    "gemma3n": {"text_config": {"model_type": "gemma3n_text"} | BASE | SLIDING | ALT_UP},
    "gemma4_text": GEMMA4,
    "gemma4": {
        "text_config": BASE
        | GEMMA4
        | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
        | {"enable_moe_block": True, "top_k_experts": 2, "num_global_key_value_heads": 1}
        | EXPERTS
    },
    "lfm2": LFM2
    | {"conv_bias": True, "block_dim": 64, "block_multiple_of": 32}
    | {"block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": LFM2
    | EXPERTS
    | {"conv_bias": False, "use_expert_bias": True, "num_dense_layers": 1},
    "granitemoehybrid": GRANITE
    | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "shared_intermediate_size": 32}
    | {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 32, "mamba_n_groups": 1}
    | {"mamba_d_conv": 4, "mamba_expand": 1, "mamba_conv_bias": True, "mamba_proj_bias": False},
    "mamba2": MAMBA
    | {"num_hidden_layers": 2, "num_heads": 4, "state_size": 32, "time_step_rank": 4}
    | {"time_step_limit": [0.01, 10.0], "expand": 1},
    "olmo_hybrid": DELTA_NET
    | {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
    | {"linear_allow_neg_eigval": True, "attention_bias": False},
    "llama4": {
        "text_config": BASE
        | {"model_type": "llama4_text", "num_hidden_layers": 4, "attention_chunk_size": 7}
        | {"floor_scale": 8, "attn_scale": 0.5, "use_qk_norm": True, "rope_scaling": None}
        | {"num_local_experts": 4, "num_experts_per_tok": 1, "interleave_moe_layer_step": 2}
        | {"intermediate_size_mlp": 96, "attention_bias": False}
    },
    "ministral3": {"rope_parameters": STEPS, "sliding_window": 6}
    | {"layer_types": ["sliding_attention", "full_attention"]},
    "mistral4": LATENT | {"rope_parameters": STEPS},
    "deepseek_v3": LATENT | {"q_lora_rank": None},
    "glm4_moe_lite": LATENT,
}
RECURRENT = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "nemotron_h"]


def write_tokenizer(folder, words=WORDS, template=TEMPLATE):
    """Byte-level, so that any text has tokens, and a token can be part of a character."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))


def random_weight(name, shape, rng):
    values = rng.standard_normal(shape)
    if "A_log" in name:
        return -3 + 0.3 * values  # a slow decay: a state that forgets at once would hide faults
    if "conv1d.weight" in name:
        return 0.5 * values
    if "norm" in name or name.endswith(("layer_scalar", "_scale", ".scale")):
        return 1 + 0.2 * values
    if len(shape) == 1:
        return 0.2 * values
    # Sharp logits, so that a drafter with similar weights is often right.
    return values * (3 if "lm_head" in name else 1) / np.sqrt(shape[-1])


def write_model(
    folder, family="llama", *, dtype="float32", seed=0, noise=0.0, bits=None, group=32, **changes
):
    """`noise` disturbs the weights, which makes a drafter that is right only some of the time."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": family} | BASE | (FAMILIES | ADAPTED).get(family, {}) | changes
    module = importlib.import_module(f"mlx_lm.models.{family}")
    model = module.Model(module.ModelArgs.from_dict(copy.deepcopy(config)))
    rng, other = np.random.default_rng(seed), np.random.default_rng(seed + 1000)
    weights = {}
    for name, value in tree_flatten(model.parameters()):
        ours, theirs = (random_weight(name, value.shape, r) for r in (rng, other))
        weights[name] = mx.array(ours + noise * (theirs - ours)).astype(getattr(mx, dtype))
    if bits:
        model.load_weights(list(weights.items()))
        model, config = quantize_model(model, config, group, bits)
        weights = dict(tree_flatten(model.parameters()))
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    write_tokenizer(folder)
    return str(folder)
