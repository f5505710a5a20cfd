"""The settings that a family in mlx-lm can take only at some values.

Each test gets the value, and the text model's config with transformers' defaults in it.
"""

from collections.abc import Callable
from typing import Any

from ...checkpoints import metadata
from ...checkpoints.reading import Config
from .keys import FULL, period

Test = Callable[[Any, Config], bool]


def _only(*allowed: object) -> Test:
    return lambda value, _: value in allowed


def _is_set(value: object, _text: Config) -> bool:
    return bool(value)


def _divides_the_width(head_dim: int | None, text: Config) -> bool:
    return head_dim in (None, metadata.size(text, "width") // metadata.size(text, "heads"))


def _is_dense_first(kinds: list[str], _text: Config) -> bool:
    return kinds == sorted(kinds)


def _gates_first(norms_first: bool, text: Config) -> bool:
    """A norm that goes by groups is known only after its gate."""
    return not (norms_first and text["mamba_rms_norm"] and text["mamba_n_groups"] > 1)


def _repeats(marks: list[bool], length: int) -> bool:
    """Return whether just the last layer in each run of that length is marked."""
    return marks == [(index + 1) % length == 0 for index in range(len(marks))]


def _is_periodic(kinds: list[str], text: Config) -> bool:
    return _repeats([kind == FULL for kind in kinds], period(text))


def _is_every_fourth(marks: list[bool], text: Config) -> bool:
    """Llama 4 without experts runs on other code, which reads its layers from the config."""
    return _repeats(marks, 4) or not text["moe_layers"]


EVEN_HEADS: dict[str, Test] = {"head_dim": _divides_the_width}
DENSE_FIRST: dict[str, Test] = {"mlp_layer_types": _is_dense_first}
PERIODIC: dict[str, Test] = {"layer_types": _is_periodic}
LIMITS: dict[str, dict[str, Test]] = {
    "cohere2": PERIODIC | EVEN_HEADS,
    "deepseek_v32": DENSE_FIRST,
    "ernie4_5_moe": {"use_bias": _only(False)},
    "exaone": EVEN_HEADS,
    "falcon_h1": {"attention_in_multiplier": _only(1), "mamba_norm_before_gate": _gates_first},
    "gemma2": {"attn_logit_softcapping": _is_set, "final_logit_softcapping": _is_set},
    "glm4_moe_lite": DENSE_FIRST,
    "glm_moe_dsa": DENSE_FIRST | {"indexer_types": lambda kinds, _: set(kinds) == {"full"}},
    "gpt2": {"scale_attn_weights": _only(True), "scale_attn_by_inverse_layer_idx": _only(False)},
    "gpt_bigcode": {"scale_attn_weights": _only(True), "multi_query": _only(True)},
    "gpt_neox": {
        "tie_word_embeddings": _only(False),
        "intermediate_size": lambda inner, text: inner == 4 * text["hidden_size"],
    },
    "internlm3": EVEN_HEADS,
    "laguna": {"gating": _is_set},
    "llama4_text": {
        "layer_types": lambda kinds, text: _is_every_fourth([k == FULL for k in kinds], text),
        "no_rope_layers": lambda ropes, text: _is_every_fourth([not r for r in ropes], text),
    },
    # In mlx-lm this family is MiniMax M2, which has no linear attention.
    "minimax": {
        "layer_types": lambda kinds, _: "linear_attention" not in kinds,
        "attn_type_list": lambda kinds, _: all(kinds),
    },
    "mixtral": EVEN_HEADS,
    "nanochat": {
        "final_logit_softcapping": _only(15),
        "rms_norm_eps": lambda eps, _: eps <= 1e-5,
        "rope_parameters": lambda rope, _: metadata.rope_type(rope) == "default",
    },
    "phi": {"qk_layernorm": _only(False)},
    "qwen2_moe": {"decoder_sparse_step": _only(1), "mlp_only_layers": _only([], None)},
    "qwen3_5_moe_text": PERIODIC,
    "qwen3_5_text": PERIODIC,
    "qwen3_next": PERIODIC,
    "recurrent_gemma": EVEN_HEADS | {"num_key_value_heads": _only(1)},
}
