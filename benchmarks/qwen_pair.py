"""The shapes of Qwen3.5-4B and of z-lab's DFlash drafter for it, in their configs' layouts."""

from typing import Any

Config = dict[str, Any]

WIDTHS = {"hidden_size": 2560, "intermediate_size": 9216, "vocab_size": 248320}
COMMON = {"dtype": "bfloat16", "rms_norm_eps": 1e-6, "max_position_embeddings": 262144}


def target(layers: int = 32, **changes: Any) -> Config:
    kinds = ["full_attention" if n % 4 == 3 else "linear_attention" for n in range(layers)]
    text = {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": layers,
        "layer_types": kinds,
        "full_attention_interval": 4,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "attn_output_gate": True,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "mtp_num_hidden_layers": 1,
        "tie_word_embeddings": True,
        "eos_token_id": 248044,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10_000_000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
    }
    return {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": text | WIDTHS | COMMON | changes,
    }


def drafter(target_layers: int = 32, mask_token: int = 248077, **changes: Any) -> Config:
    config = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "dflash_config": {
            "block_size": 16,
            "mask_token_id": mask_token,
            "target_layer_ids": list(range(1, target_layers, 4)),
        },
        "num_target_layers": target_layers,
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
        "sliding_window": 4096,
        "use_sliding_window": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000_000},
    }
    return config | WIDTHS | COMMON | changes
