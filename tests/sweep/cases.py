"""The families that both libraries know, at a tiny size, and the settings to try on each."""

import copy
import inspect
import re

from transformers import CONFIG_MAPPING

from .recording import VOCAB

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def each(value, keys):
    return dict.fromkeys(keys.split(), value)


# A family takes those of these that its config has.
SIZES = (
    each(VOCAB, "vocab_size vocab_size_per_layer_input")
    | each(64, "hidden_size n_embd d_model lru_width mamba_d_ssm")
    | each(96, "intermediate_size intermediate_size_mlp ffn_hidden_size dense_intermediate_size")
    | each(2, "num_hidden_layers n_layer n_layers num_layers")
    | each(4, "num_attention_heads n_head n_heads num_heads num_sliding_attention_heads")
    | each(2, "num_key_value_heads linear_num_key_heads index_n_heads")
    | each(16, "head_dim v_head_dim qk_nope_head_dim index_head_dim linear_value_head_dim")
    | each(256, "max_position_embeddings n_positions max_seq_len model_max_length")
    | each(256, "original_max_position_embeddings")
    | each(4, "num_experts num_local_experts n_routed_experts moe_num_experts")
    | each(2, "num_experts_per_tok num_experts_per_token moe_k moe_topk zero_expert_num")
    | each(32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size")
    | each(32, "moe_shared_expert_intermediate_size expert_ffn_hidden_size share_expert_dim")
    | each(32, "kv_lora_rank q_lora_rank hidden_size_per_layer_input laurel_rank moe_hidden_size")
    | each(32, "linear_key_head_dim linear_head_dim state_size ssm_state_size mamba_d_state")
    | each(1, "n_group topk_group num_expert_group first_k_dense_replace num_dense_layers")
    | each(1, "n_shared_experts num_shared_experts moe_layer_end_index")
    | each(4, "linear_num_value_heads linear_num_heads mamba_num_heads")
    | each(8, "qk_rope_head_dim rotary_dim chunk_size mamba_chunk_size mamba_n_heads")
    | each(16, "mamba_d_head mamba_head_dim block_multiple_of")
    | each(0, "pad_token_id num_nextn_predict_layers num_kv_shared_layers")
    | each(1, "bos_token_id eos_token_id")
    | {"query_pre_attn_scalar": 24, "n_groups": 2}
)
WINDOW = 7
MIXED = {"layer_types": [SLIDING, FULL]}
HYBRID = {"layer_types": [LINEAR, FULL]}
FOUR = {"num_hidden_layers": 4}
LATENT = {"num_key_value_heads": 4, "head_dim": 8}
SHARED = {"layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2} | FOUR
STEPS = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 32.0, "llama_4_scaling_beta": 0.5}
STEPS |= {"original_max_position_embeddings": 8, "mscale": 1.0, "mscale_all_dim": 1.0}
LLAMA4 = FOUR | {"attention_chunk_size": 7, "floor_scale": 8, "num_experts_per_tok": 1}
SECTIONS = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [2, 3, 3]}
GEMMA4 = SHARED | {"global_head_dim": 32, "top_k_experts": 2, "num_global_key_value_heads": 1}

# For each `model_type`, what its text model needs beyond `SIZES`.
FAMILIES = (
    each(
        {}, "apertus bitnet cohere ernie4_5 ernie4_5_moe exaone falcon_mamba gemma gemma2 glm glm4"
    )
    | each({}, "glm4_moe gpt2 gpt_bigcode gpt_oss gptj granite granitemoe helium dots1")
    | each({}, "hunyuan_v1_dense internlm3 iquestcoder llama llava mamba minimax minimax_m2")
    | each(
        {},
        "minimax_m3_vl ministral mistral mistral3 mixtral nanochat nemotron nemotron_h olmo olmo2",
    )
    | each({}, "olmoe phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe seed_oss solar_open")
    | each({}, "idefics3 smolvlm stablelm starcoder2")
    | each(MIXED, "afmoe exaone_moe gemma3 gemma3_text laguna mellum mimo_v2_flash olmo3")
    | each(FOUR, "cohere2 exaone4 muse_glimmer muse_spark smollm3")
    | each(FOUR, "qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text qwen3_next")
    | each(HYBRID, "olmo_hybrid granitemoehybrid")
    | each(LATENT, "deepseek_v2 deepseek_v3 deepseek_v32 glm4_moe_lite glm_moe_dsa kimi_k25")
    | each(LATENT, "longcat_flash minicpm3")
    | each(LATENT | HYBRID | {"q_lora_rank": None}, "bailing_hybrid kimi_linear")
    | each({"layer_types": ["conv", FULL]}, "lfm2 lfm2_moe")
    | each(LLAMA4, "llama4 llama4_text")
    | each(GEMMA4, "gemma4 gemma4_text gemma4_unified")
    | each({"rope_parameters": SECTIONS}, "qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe")
    | each(SHARED | {"activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0]}, "gemma3n_text")
    | {
        "dbrx": {
            "attn_config": {"kv_n_heads": 2, "clip_qkv": 1.0, "rope_theta": 10000.0},
            "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
        },
        "falcon_h1": {"mamba_n_heads": 4, "mamba_norm_before_gate": False},
        "gpt_neox": {"intermediate_size": 256},
        "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
        "mamba2": {"num_heads": 8},
        "ministral3": {"rope_parameters": STEPS},
        "mistral4": {"num_key_value_heads": 4, "head_dim": 24, "rope_parameters": STEPS},
        "recurrent_gemma": {
            "num_hidden_layers": 3,
            "num_key_value_heads": 1,
            "attention_window_size": WINDOW,
        },
    }
)
POPULAR = (
    "llama|qwen|gemma|m(i|ini)[sx]tral|phi|gpt_oss|granite|olmo|glm|deepseek|lfm|smol|ernie4_5_moe"
)
# The cases that `./dev test` runs: each popular family, and one or two for each correction.
TESTED = "|".join(
    [
        rf"^({POPULAR})\w*: as saved",
        r"^llama: (YaRN|llama3|linear|dynamic|older|defaults|stored|mlp_bias|LongRoPE across)",
        r"^gemma3_text: (YaRN$|older|soft|layer_types)",
        r"^(gemma2|gemma4|qwen3): stored",
        r"^(mixtral|granitemoe|qwen3_next): fused",
        r"^(phi3|qwen2|smollm3|starcoder2): window",
        r"^(phi3|phimoe): LongRoPE",
        r"^deepseek_v3: (YaRN with mscale|rope_interleave|tie_word)",
        r"^(gpt_oss|glm4_moe_lite|llama4_text|mamba2): scalars",
        r"^olmoe?: soft|^qwen3: attention_bias|^qwen2_moe: (norm_topk|qkv_bias)",
        r"^(jamba|minicpm3): as saved|^exaone_moe: expert|^granitemoehybrid: Mamba",
    ]
)

ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn"} | ORIGINAL
SCALINGS = {
    "YaRN": YARN,
    "linear RoPE": {"rope_type": "linear", "factor": 4.0},
    "YaRN with attention_factor": YARN | {"attention_factor": 1.4, "truncate": False},
    "YaRN with mscale": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    "dynamic RoPE": {"rope_type": "dynamic", "factor": 4.0},
    "llama3 RoPE": ORIGINAL
    | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
}
EVERY_SCALING = "llama", "qwen3", "deepseek_v3", "gemma3_text", "gpt_oss", "mixtral"
SCALAR = re.compile(r"multiplier$|scal(e|ing|ing_factor)$|eps(ilon)?$|swiglu_|temperature$")
CAP = re.compile(r"soft_?cap|^clip_qkv$")
ACTIVATION = re.compile(r"hidden_act|activation_function")
# Switches that change how transformers computes, or what it returns, and not the logits.
INERT = re.compile(r"^output_|^return_|^is_|cache|kernels|mambapy|scan|fp32|upcast|cross_|rescale")
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "depth": 1}
TOWER |= {"num_attention_heads": 2, "num_heads": 2, "embed_dim": 32, "num_key_value_heads": 2}

AUDIO = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "out_hidden_size": 64}
TOWERS = {"muse_spark": {"audio_config": AUDIO, "out_hidden_size": 32, "projector_hidden_size": 32}}


def text_class(family):
    kind = CONFIG_MAPPING[family]
    return type(kind().text_config) if "text_config" in kind.sub_configs else kind


def tiny_config(family, changes):
    """Make transformers' config. A multimodal model's towers are cut down too."""
    kind, text = CONFIG_MAPPING[family], text_class(family)
    known = inspect.signature(text).parameters.keys() | text.attribute_map.keys()
    own = {key: value for key, value in SIZES.items() if key in known} | FAMILIES[family]
    if getattr(text(), "sliding_window", None):
        own["sliding_window"] = WINDOW
    config = text(**copy.deepcopy(own | changes))
    if kind is text:
        return config
    towers = {
        name: {key: TOWER[key] for key in TOWER.keys() & tower.to_dict().keys()}
        | {"model_type": tower.model_type}
        for name in kind.sub_configs.keys() - {"text_config"}
        if (tower := getattr(kind(), name))
    }
    towers |= TOWERS.get(family, {})
    tied = {key: changes[key] for key in changes.keys() & {"tie_word_embeddings"}}
    return kind(text_config=config.to_dict(), **towers, **tied)


def settings(family):
    """Yield a name and the changes to the config, for each setting that the family has."""
    stated = tiny_config(family, {}).get_text_config().to_dict()
    yield "as saved", {}
    yield from ((name, {}) for name in ("defaults left out", "stored head", "fused experts"))
    switches = {k: not v for k, v in stated.items() if isinstance(v, bool) and not INERT.search(k)}
    switches.pop("use_sliding_window", None)
    yield from ((f"{key} {str(value).lower()}", {key: value}) for key, value in switches.items())
    numbers = {k: v for k, v in stated.items() if SCALAR.search(k) and type(v) in (int, float)}
    yield "scalars", {k: 0.01 if "eps" in k else v * 2 for k, v in numbers.items()}
    if (
        "head_dim" in stated
        and "kv_lora_rank" not in stated
        and not family.endswith(("vl", "vl_moe", "mamba2"))
    ):
        yield "wide heads", {"head_dim": 32}
    for key in "layer_types", "mlp_layer_types", "no_rope_layers":
        if len(set(stated.get(key) or ())) > 1:
            yield f"{key} reversed", {key: stated[key][::-1]}
    if caps := [key for key in stated if CAP.search(key)]:
        yield "soft caps", dict.fromkeys(caps, 1.5)
    if any(map(stated.get, caps)):
        yield "no soft caps", dict.fromkeys(caps)
    if activations := [key for key in stated if ACTIVATION.search(key)]:
        yield "another activation", dict.fromkeys(activations, "relu")
    if shared := [key for key in stated if key.endswith("shared_experts")]:
        yield "expert groups", dict.fromkeys([*shared, *stated.keys() & {"n_group"}], 2)
    if "mamba_n_groups" in stated:
        yield (
            "Mamba groups",
            {"mamba_n_groups": 2} | dict.fromkeys(stated.keys() & {"mamba_rms_norm"}, True),
        )
    if "position_embedding_type" in stated:
        yield "with RoPE", {"position_embedding_type": "rope"}
    if "sliding_window" in stated and stated["sliding_window"] != WINDOW:
        switch = {"use_sliding_window": True, "max_window_layers": 1}
        yield "window", {"sliding_window": WINDOW} | {k: switch[k] for k in switch if k in stated}
    if rope := stated.get("rope_parameters"):
        yield from _ropes(family, rope)


def _ropes(family, rope):
    def scaled(scaling, **others):
        own = rope.get(FULL, rope) | {"rope_theta": 300.0} | scaling
        return {"rope_parameters": rope | {FULL: own} if FULL in rope else own} | others

    for name in SCALINGS if family in EVERY_SCALING else ["YaRN"]:
        yield name, scaled(SCALINGS[name])
    yield "older RoPE keys", scaled({} if "factor" in rope else SCALINGS["linear RoPE"])
    if family in ("phi3", "phimoe", "llama", "minicpm3"):
        pairs = range(4 if family == "minicpm3" else 8)
        factors = {
            "short_factor": [1 + i / 8 for i in pairs],
            "long_factor": [2.0 + i for i in pairs],
        }
        factors |= {"short_mscale": 1.2, "long_mscale": 1.2} if family == "phimoe" else {}
        for name, length in ("within", 64), ("across", 22), ("beyond", 12):
            original = {"original_max_position_embeddings": length}
            longrope = scaled({"rope_type": "longrope"} | factors | original, **original)
            yield f"LongRoPE {name} its original length", longrope
