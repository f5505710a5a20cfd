"""Qwen3.5-4B and z-lab's drafter with random weights: narrowed, but laid out as they are published.

The head sizes, the pattern of layers, the window and the block are the real ones.
"""

import runpy
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models import qwen3_5

import drafting
import tiny
from quickset_engine.speculation.drafters.trained import block
from quickset_engine.speculation.drafters.trained.config import BlockConfig

PAIR = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "qwen_pair.py"))
LAYERS = 8
WIDTHS = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": tiny.VOCAB}
WIDTHS |= {"num_attention_heads": 2, "num_key_value_heads": 1}
MIXERS = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 32}
VISION = {"model_type": "qwen3_5", "depth": 1, "hidden_size": 32, "intermediate_size": 64}
VISION |= {"num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16, "in_channels": 3}
VISION |= {"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}
TOWER = {
    "patch_embed.proj": (32, 3, 2, 16, 16),
    "blocks.0.norm1": (32,),
    "blocks.0.attn.qkv": (96, 32),
    "blocks.0.attn.proj": (32, 32),
    "blocks.0.norm2": (32,),
    "blocks.0.mlp.linear_fc1": (64, 32),
    "blocks.0.mlp.linear_fc2": (32, 64),
    "merger.norm": (32,),
    "merger.linear_fc1": (128, 128),
    "merger.linear_fc2": (64, 128),
}


def _random(shapes, dtype):
    rng = np.random.default_rng(0)
    return {n: mx.array(tiny.random_weight(n, s, rng)).astype(dtype) for n, s in shapes.items()}


def _shapes(module):
    return {name: array.shape for name, array in tree_flatten(module.parameters())}


def write_target(folder, dtype):
    def config():  # mlx-lm edits the one that it is given
        return PAIR["target"](LAYERS, **WIDTHS, **MIXERS, eos_token_id=265)

    shapes = {"model.visual.pos_embed.weight": (16, 32)}
    for name, shape in TOWER.items():
        shapes |= {f"model.visual.{name}.weight": shape, f"model.visual.{name}.bias": shape[:1]}
    for name, shape in _shapes(qwen3_5.Model(qwen3_5.ModelArgs.from_dict(config()))).items():
        published = name.replace("language_model.model.", "model.language_model.")
        shapes[published] = (shape[0], 1, shape[1]) if "conv1d" in name else shape
    drafting.write(folder, config() | {"vision_config": VISION}, _random(shapes, dtype))
    tiny.write_tokenizer(folder)
    return str(folder)


def write_drafter(folder, dtype):
    config = PAIR["drafter"](LAYERS, mask_token=tiny.VOCAB - 1, **WIDTHS)
    module, _ = block.build(BlockConfig.read(config), {})
    return drafting.write(folder, config, _random(_shapes(module), dtype))
