"""The places where a family in mlx-lm computes something other than it does in transformers.

Each function takes a model whose weights are assigned, and its settings as transformers reads them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import llama4, nemotron_h

from ...checkpoints.reading import Config
from .. import seam
from ..seam import Module


class Clipped(nn.Module):  # type: ignore[misc]
    def __init__(self, inner: Module, limit: float) -> None:
        super().__init__()
        self.inner, self.limit = inner, limit

    def __call__(self, x: mx.array) -> mx.array:
        return mx.clip(self.inner(x), -self.limit, self.limit)


def _clip_qkv(names: tuple[str, ...], model: Module, settings: Config) -> None:
    for layer in model.layers if settings["clip_qkv"] else ():
        for name in names:
            layer.self_attn[name] = Clipped(layer.self_attn[name], settings["clip_qkv"])


def _ernie(model: Module, _settings: Config) -> None:
    """Experts are chosen by their scores plus a bias. The code partitions the negated scores."""

    def choose(bias: mx.array, negated: mx.array, **where: Any) -> mx.array:
        return mx.argpartition(negated - bias, **where)

    for mlp in (layer.mlp for layer in model.layers if "choice_bias" in layer.mlp):
        seam.rebind(mlp, mx=seam.namespace(mx, argpartition=partial(choose, mlp.choice_bias)))


def _gemma3(model: Module, settings: Config) -> None:
    """Only the text model caps its logits. The multimodal one ignores the setting."""
    if (cap := settings["final_logit_softcapping"]) and "language_model" not in model:
        seam.wrap(model, "__call__", lambda run, *args, **kw: mx.tanh(run(*args, **kw) / cap) * cap)


def _glm(model: Module, settings: Config) -> None:
    for layer in model.layers:
        share = settings["rope_parameters"]["partial_rotary_factor"]
        layer.self_attn.rope.dims = int(settings["head_dim"] * share)


def _glm4_moe_lite(model: Module, _settings: Config) -> None:
    for layer in model.layers:
        for name in layer.self_attn.keys() & {"q_a_layernorm", "kv_a_layernorm"}:
            layer.self_attn[name].eps = 1e-6


def _gpt_oss(model: Module, settings: Config) -> None:
    for layer in model.layers:
        activation = layer.mlp.experts.activation
        activation._alpha, activation._limit = settings["swiglu_alpha"], settings["swiglu_limit"]


def _jamba(model: Module, _settings: Config) -> None:
    """The softmax runs over all experts, and not only over the chosen ones."""

    def shares(gates: mx.array, chosen: mx.array, axis: int) -> mx.array:
        return mx.take_along_axis(mx.softmax(gates, axis, precise=True), chosen, axis)

    ops = seam.namespace(mx, take_along_axis=shares, softmax=lambda scores, **_: scores)
    for mlp in (layer.feed_forward for layer in model.layers if "router" in layer.feed_forward):
        seam.rebind(mlp, mx=ops)


def _llama4(model: Module, settings: Config) -> None:
    """The norm on queries and keys has the epsilon of all other norms."""

    def norm(x: mx.array, weight: None, eps: float) -> mx.array:
        return mx.fast.rms_norm(x, weight, settings["rms_norm_eps"])

    ops = seam.namespace(mx, fast=seam.namespace(mx.fast, rms_norm=norm))
    for attention in (layer.self_attn for layer in model.layers):
        if isinstance(attention, llama4.Attention) and attention.use_qk_norm:
            seam.rebind(attention, mx=ops)


def _mamba2(model: Module, settings: Config) -> None:
    _one_epsilon("layer_norm_epsilon", model, settings)
    _norm_by_groups(model, settings)


def _norm_by_groups(model: Module, settings: Config) -> None:
    """Mamba-2's gated norm goes by groups, as mlx-lm has it only in Nemotron-H."""
    epsilon = settings.get("rms_norm_eps") or settings["layer_norm_epsilon"]
    for mixer in model.modules():
        if (groups := getattr(mixer, "n_groups", 1)) > 1 and {"conv1d", "norm"} <= mixer.keys():
            weight = mixer.norm.weight
            mixer.norm = nemotron_h.MambaRMSNormGated(len(weight), epsilon, len(weight) // groups)
            mixer.norm.weight = weight


def _minicpm3(model: Module, settings: Config) -> None:
    """The logits are scaled down with a tied head too."""
    if "lm_head" not in model:
        scale = settings["dim_model_base"] / settings["hidden_size"]
        seam.wrap(model, "__call__", lambda run, *args, **kw: run(*args, **kw) * scale)


def _one_epsilon(key: str, model: Module, settings: Config) -> None:
    """mlx-lm leaves some of the family's norms at its own default."""
    for norm in (module for module in model.modules() if type(module).__name__ == "RMSNorm"):
        norm.eps = settings[key]


def _qwen2_moe(model: Module, settings: Config) -> None:
    def shares(gates: mx.array, chosen: mx.array, axis: int) -> mx.array:
        scores = mx.take_along_axis(gates, chosen, axis)
        return scores / scores.sum(axis, keepdims=True)

    for layer in model.layers if settings["norm_topk_prob"] else ():
        seam.rebind(layer.mlp, mx=seam.namespace(mx, take_along_axis=shares))


CORRECTIONS: dict[str, Callable[[Module, Config], None]] = {
    "ernie4_5_moe": _ernie,
    "falcon_h1": _norm_by_groups,
    "falcon_mamba": partial(_one_epsilon, "layer_norm_epsilon"),
    "gemma3_text": _gemma3,
    "glm": _glm,
    "glm4_moe_lite": _glm4_moe_lite,
    "gpt_oss": _gpt_oss,
    "granitemoehybrid": _norm_by_groups,
    "jamba": _jamba,
    "llama4_text": _llama4,
    "mamba": partial(_one_epsilon, "layer_norm_epsilon"),
    "mamba2": _mamba2,
    "minicpm3": _minicpm3,
    "olmo": partial(_clip_qkv, ("q_proj", "k_proj", "v_proj")),
    "olmoe": partial(_clip_qkv, ("q_norm", "k_norm", "v_proj")),
    "qwen2_moe": _qwen2_moe,
    "recurrent_gemma": partial(_one_epsilon, "rms_norm_eps"),
}
