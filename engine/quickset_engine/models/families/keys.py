"""The config keys that mlx-lm asks of a family, where transformers saves them otherwise.

Each function takes the text model's config, with transformers' defaults in it.
"""

from collections.abc import Callable

from ...checkpoints.reading import Config

FULL = "full_attention"


def period(text: Config) -> int:
    """Return how many layers there are up to and including the first with full attention."""
    kinds: list[str] = text["layer_types"]
    return kinds.index(FULL) + 1 if FULL in kinds else 1


def _unless_stated(**keys: object) -> Callable[[Config], Config]:
    return lambda text: keys | text


def _deepseek_v2(text: Config) -> Config:
    return {"rope_scaling": text["rope_scaling"] or {"factor": 1}}


def _exaone4(text: Config) -> Config:
    pattern = "".join("G" if kind == FULL else "L" for kind in text["layer_types"])
    return {"sliding_window_pattern": pattern if text["sliding_window"] else None}


def _gemma4(text: Config) -> Config:
    wide: Config = next(iter((text.get("per_layer_config") or {}).values()), {})
    return {
        "global_head_dim": wide.get("head_dim", text["head_dim"]),
        "num_global_key_value_heads": wide.get("num_key_value_heads"),
        "hidden_size_per_layer_input": 0,
    } | text


def _granite_hybrid(text: Config) -> Config:
    kinds = [
        "attention" if kind in (FULL, "attention") else "mamba" for kind in text["layer_types"]
    ]
    positions = "rope" if text["position_embedding_type"] == "rope" else "nope"
    return {"layer_types": kinds, "position_embedding_type": positions}


def _llama_layers(text: Config) -> Config:
    """mlx-lm's Llama needs a layer with full attention. `install_windows` adds the windows."""
    return {} if FULL in text["layer_types"] else {"layer_types": None}


def _rotary_dim(text: Config) -> Config:
    return {"rotary_dim": int(text["head_dim"] * text.get("partial_rotary_factor", 1))}


def _dense_layers(text: Config) -> Config:
    return {"first_k_dense_replace": text["mlp_layer_types"].count("dense")}


DEEPSEEK_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
KEYS: dict[str, Callable[[Config], Config]] = {
    "apertus": _unless_stated(mlp_bias=False, post_norm=False, qk_norm=True),
    "cohere2": lambda text: {"sliding_window_pattern": period(text)},
    "deepseek_v2": _deepseek_v2,
    "deepseek_v32": _dense_layers,
    "exaone": lambda text: {
        "num_layers": text["num_hidden_layers"],
        "layer_norm_epsilon": text["rms_norm_eps"],
    },
    "exaone4": _exaone4,
    "exaone_moe": lambda text: {"is_moe_layer": [k == "sparse" for k in text["mlp_layer_types"]]},
    "gemma3_text": lambda text: {"sliding_window_pattern": period(text)},
    "gemma3n_text": lambda text: {"rope_local_base_freq": text["rope_theta"]} | text,
    "gemma4_text": _gemma4,
    "gemma4_unified_text": _gemma4,
    "glm4_moe_lite": _dense_layers,
    "glm_moe_dsa": lambda text: DEEPSEEK_ROUTER | text | _dense_layers(text),
    "gpt2": lambda text: {"n_ctx": text["n_positions"]},
    "gpt_bigcode": lambda text: {"n_inner": text["n_inner"] or 4 * text["n_embd"]},
    "gpt_neox": lambda text: {
        "rotary_emb_base": text["rope_theta"],
        "rotary_pct": text["partial_rotary_factor"],
    },
    "granitemoehybrid": _granite_hybrid,
    "lfm2": lambda text: {"block_dim": text["hidden_size"]},
    "longcat_flash": _unless_stated(
        attention_method="MLA",
        zero_expert_type="identity",
        mla_scale_q_lora=True,
        mla_scale_kv_lora=True,
    ),
    "mamba2": lambda text: {"intermediate_size": text["num_heads"] * text["head_dim"]},
    "minicpm3": lambda _: {"rope_scaling": {}},
    "minimax_m2": lambda text: {"shared_intermediate_size": 0} | _rotary_dim(text) | text,
    "minimax_m3_vl_text": _rotary_dim,
    "ministral": _llama_layers,
    "olmo": lambda _: {"rms_norm_eps": 1e-5},
    "qwen3_5_text": lambda text: {"full_attention_interval": period(text)},
    "qwen3_5_moe_text": lambda text: {"full_attention_interval": period(text)},
    "qwen3_next": lambda text: {"full_attention_interval": period(text)},
    "qwen3_vl_moe_text": _unless_stated(norm_topk_prob=True),
    "smollm3": _llama_layers,
    "solar_open": _unless_stated(
        intermediate_size=0, first_k_dense_replace=0, partial_rotary_factor=1.0
    ),
}
