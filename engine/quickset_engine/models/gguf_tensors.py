"""Gives a GGUF file's tensors the names and the order that mlx-lm's modules have."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..checkpoints import GgufCheckpoint
from ..checkpoints.gguf.file import Tensor
from ..checkpoints.reading import Config

Order = NDArray[np.intp]
Tensors = dict[str, Any]  # a matrix is a `Tensor` that is still on disk, and the rest are arrays

# A pattern for the path of a parameter within a layer, and the name of its tensor there.
IN_LAYER = {
    r"self_attn\.([qkv]|qkv)_proj": r"attn_\1",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.([qk])_norm": r"attn_\1_norm",
    r"self_attn\.sinks": "attn_sinks.weight",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "post_attention_norm",
    r"pre_feedforward_layernorm": "ffn_norm",
    r"post_feedforward_layernorm": "post_ffw_norm",
    r"mlp\.gate_up_proj": "ffn_up",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    r"\w+\.(?:switch_mlp|experts)\.(\w+)_proj": r"ffn_\1_exps",
    r"mlp\.shared_expert\.(\w+)_proj": r"ffn_\1_shexp",
    r"mlp\.shared_expert_gate": "ffn_gate_inp_shexp",
    r"\w+\.(?:gate|router\.layer|router)": "ffn_gate_inp",
    r"linear_attn\.in_proj_qkv": "attn_qkv",
    r"linear_attn\.in_proj_z": "attn_gate",
    r"linear_attn\.in_proj_a": "ssm_alpha",
    r"linear_attn\.in_proj_b": "ssm_beta",
    r"linear_attn\.out_proj": "ssm_out",
    r"linear_attn\.(conv1d|norm)": r"ssm_\1",
    r"linear_attn\.A_log": "ssm_a",
    r"linear_attn\.dt_bias": "ssm_dt.bias",
}
OUTSIDE = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
# Their rows of queries and keys are stored in the pairs that RoPE turns, not in halves.
PAIRED = "llama", "mistral3", "granite", "granitemoe", "smollm3"
UNUSED = re.compile(r"(v|a|mm|mtp)\.|rope_factors_")  # a tower, and what the config has taken
JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def stored_name(path: str) -> str:
    """Name the tensor for a parameter of mlx-lm's module."""
    if not (inner := re.search(r"layers\.(\d+)\.(.*?)(\.weight|\.bias)?$", path)):
        *_, owner, part = path.split(".")
        return f"{OUTSIDE[owner]}.{part}"
    matches = ((re.fullmatch(pattern, inner[2]), name) for pattern, name in IN_LAYER.items())
    name = next((found.expand(name) for found, name in matches if found), inner[2])
    return f"blk.{inner[1]}.{name}{inner[3] or ''}"


def arranged(checkpoint: GgufCheckpoint) -> Tensors:
    """Undo what llama.cpp's converter has done to the tensors."""
    config, architecture = checkpoint.config, checkpoint.metadata["general.architecture"]
    tensors: Tensors = {}
    for name, tensor in checkpoint.tensors.items():
        layer = re.match(r"blk\.(\d+)\.", name)
        if not UNUSED.match(name) and not (layer and int(layer[1]) >= config["num_hidden_layers"]):
            is_small = len(tensor.shape) == 1 or name.endswith((".bias", "conv1d.weight"))
            tensors[name] = tensor.values() if is_small else tensor
    for layer_name in (f"blk.{index}." for index in range(config["num_hidden_layers"])):
        own = {
            k.removeprefix(layer_name): v for k, v in tensors.items() if k.startswith(layer_name)
        }
        tensors = {name: v for name, v in tensors.items() if not name.startswith(layer_name)}
        _arrange_layer(own, architecture, config)
        tensors |= {layer_name + name: tensor for name, tensor in own.items()}
    if architecture == "gemma3":  # mlx-lm adds the 1 itself
        tensors |= {k: tensor - 1 for k, tensor in tensors.items() if k.endswith("norm.weight")}
    return tensors


def _arrange_layer(own: Tensors, architecture: str, config: Config) -> None:
    if "post_attention_norm.weight" not in own and "ffn_norm.weight" in own:
        own["post_attention_norm.weight"] = own.pop("ffn_norm.weight")
    if fused := own.pop("ffn_gate_up_exps.weight", None):
        _cut(own, fused, ("ffn_gate_exps", "ffn_up_exps"), fused.shape[-2] // 2)
    for name in [name for name in own if re.match(r"attn_[qk]\.", name) and architecture in PAIRED]:
        rows = np.arange(own[name].shape[0]).reshape(-1, config["head_dim"] // 2, 2)
        own[name] = own[name].take(rows.swapaxes(1, 2).ravel())
    if "ssm_a" in own:
        _arrange_delta_net(own, config)


def _arrange_delta_net(own: Tensors, config: Config) -> None:
    """Its value heads are stored by their rank within a key head, and not by the key head."""
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    dim, before = config["linear_value_head_dim"], 2 * keys * config["linear_key_head_dim"]
    for (name, parts), at in zip(JOINED.items(), (before + values * dim, values), strict=True):
        if fused := own.pop(f"{name}.weight", None):
            _cut(own, fused, parts, at)
    heads = np.arange(values).reshape(-1, keys).T.ravel()
    rows = np.arange(values * dim).reshape(values, dim)[heads].ravel()
    channels = np.concatenate([np.arange(before), before + rows])
    for name in "ssm_a", "ssm_dt.bias", "ssm_alpha.weight", "ssm_beta.weight":
        own[name] = own[name].take(heads)
    own["attn_gate.weight"] = own["attn_gate.weight"].take(rows)
    own["attn_qkv.weight"] = own["attn_qkv.weight"].take(channels)
    own["ssm_conv1d.weight"] = own["ssm_conv1d.weight"][channels]
    own["ssm_a"] = np.log(-own["ssm_a"])


def _cut(own: Tensors, fused: Tensor, names: tuple[str, str], at: int) -> None:
    for name, rows in zip(names, np.split(np.arange(fused.shape[-2]), [at]), strict=True):
        own[f"{name}.weight"] = fused.take(rows)
