"""Tiny random checkpoints that can see, as mlx-vlm converts real ones, and pictures for them."""

import copy
import importlib
import io
import json

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_vlm.utils import update_module_configs
from PIL import Image as Picture
from tokenizers import Tokenizer

import tiny

START, PAD, END = 266, 267, 268
TAGS = ["<fake_token_around_image>", "<image>", "<end_of_image>", "<global-img>"]
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
SIGLIP = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIGLIP |= {"num_attention_heads": 2, "patch_size": 4, "image_size": 32}
MROPE = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64}
QWEN_TOWER |= {"num_heads": 2, "patch_size": 4, "num_position_embeddings": 36}
QWEN = {"image_token_id": PAD, "vision_start_token_id": START, "vision_end_token_id": END}
QWEN_PROCESSOR = HALVES | {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 2048}}
QWEN3_5 = tiny.BASE | tiny.DELTA_NET | {"model_type": "qwen3_5_text", "head_dim": 32}
QWEN3_5["rope_parameters"] = MROPE | {"rope_theta": 20.0, "partial_rotary_factor": 0.5}
GEMMA4 = {"image_token_id": PAD, "boi_token_id": START, "eoi_token_id": END, "audio_config": None}
GEMMA4 |= {"vocab_size": tiny.VOCAB}
GEMMA4["vision_config"] = SIGLIP | {"num_key_value_heads": 2, "head_dim": 16}
GEMMA4["vision_config"] |= {"position_embedding_size": 64, "pooling_kernel_size": 2}
GEMMA4_TEXT = tiny.BASE | tiny.GEMMA4 | {"model_type": "gemma4_text"}
GEMMA4_TEXT |= {"use_double_wide_mlp": False, "final_logit_softcapping": 30.0}
GEMMA4_TEXT |= {"num_hidden_layers": 4, "layer_types": tiny.GEMMA4["layer_types"][:4]}
GEMMA4_TEXT["rope_parameters"] = {
    "full_attention": {
        "rope_type": "proportional",
        "rope_theta": 1e3,
        "partial_rotary_factor": 0.25,
    },
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
GEMMA4_PROCESSOR = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 16}
# Each has its config, and its image processor's.
FAMILIES = {
    "idefics3": (
        {"text_config": tiny.BASE | {"model_type": "llama"}, "image_token_id": PAD}
        | {"vision_config": SIGLIP | {"model_type": "idefics3"}, "scale_factor": 4},
        HALVES | {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    ),
    "qwen3_5": (
        QWEN | {"text_config": QWEN3_5, "vision_config": QWEN_TOWER},
        QWEN_PROCESSOR,
    ),
    "qwen3_5_moe": (
        QWEN
        | {"text_config": QWEN3_5 | tiny.EXPERTS | {"model_type": "qwen3_5_moe_text"}}
        | {"vision_config": QWEN_TOWER},
        QWEN_PROCESSOR,
    ),
    "qwen3_vl": (
        QWEN
        | {"vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}}
        | {
            "text_config": tiny.BASE
            | {"model_type": "qwen3_vl_text", "num_hidden_layers": 3}
            | {"rope_scaling": MROPE, "rope_theta": 20.0}
        },
        QWEN_PROCESSOR,
    ),
    "gemma3": (
        {"image_token_index": PAD, "boi_token_index": START, "eoi_token_index": END}
        | {"vocab_size": tiny.VOCAB, "mm_tokens_per_image": 16}
        | {"vision_config": SIGLIP | {"model_type": "siglip_vision_model"}}
        | {
            "text_config": tiny.BASE
            | tiny.FAMILIES["gemma3_text"]
            | {"model_type": "gemma3_text", "mm_tokens_per_image": 16, "rope_theta": 1e6}
            | {"num_hidden_layers": 3, "sliding_window": 24}
        },
        HALVES | {"size": {"height": 32, "width": 32}},
    ),
    "gemma4": (GEMMA4 | {"text_config": GEMMA4_TEXT}, GEMMA4_PROCESSOR),
    "gemma4-two-way": (
        GEMMA4
        | {
            "text_config": GEMMA4_TEXT
            | {"use_bidirectional_attention": "vision", "sliding_window": 24}
        },
        GEMMA4_PROCESSOR,
    ),
}


def write_model(folder, family, bits=None, dtype=mx.float32, **changes):
    config, processor = copy.deepcopy(FAMILIES[family])
    config |= {"model_type": family.partition("-")[0]} | changes
    module, own = (
        importlib.import_module(f"mlx_vlm.models.{config['model_type']}"),
        copy.deepcopy(config),
    )
    parts = update_module_configs(
        module.ModelConfig.from_dict(own), module, own, ["text", "vision"]
    )
    model, rng = module.Model(parts), np.random.default_rng(0)
    weights = [
        (name, mx.array(tiny.random_weight(name, value.shape, rng)).astype(dtype))
        for name, value in tree_flatten(model.parameters())
    ]
    model.load_weights(weights)
    if bits:
        config["quantization"] = {"group_size": 32, "bits": bits}
        nn.quantize(model, 32, bits, class_predicate=_can_be_quantised)
    weights = dict(tree_flatten(model.parameters()))
    if family == "gemma3":  # its head is tied
        del weights["language_model.lm_head.weight"]
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    tiny.write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(TAGS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


def _can_be_quantised(_, module):
    return hasattr(module, "to_quantized") and module.weight.shape[-1] % 32 == 0


def noise(seed, width=56, height=32):
    return Picture.fromarray(
        np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype="u1")
    )


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()
