"""A checkpoint that cannot be served is refused from its config, before any weight is fetched."""

import json

import pytest

import tiny
from quickset_engine import LoadError, Options
from quickset_engine.checkpoints import open_checkpoint
from quickset_engine.loading.plan import LoadPlan, download

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def config_alone(folder, family, **changes):
    config = {"model_type": family} | tiny.BASE | (tiny.FAMILIES | tiny.ADAPTED).get(family, {})
    (folder / "config.json").write_text(json.dumps(config | changes))
    return str(folder)


def refusal(folder, traits):
    """The folder has no weights, so any later stage would complain about that instead."""
    with pytest.raises(LoadError, match=r"^cannot serve") as caught:
        download(folder, Options(), traits)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("stated", "name"),
    [
        ({"quant_method": "gptq", "bits": 4}, "GPTQ"),
        (FP8, "block FP8"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "awq", "version": "GEMV"}, "AWQ (gemv)"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, "compressed-tensors"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "ModelOpt (FP8)"),
        ({"quant_method": "hqq"}, "hqq"),
    ],
)
def test_a_foreign_quantisation_is_named(tmp_path, best_backend, stated, name):
    folder = config_alone(tmp_path, "qwen3", quantization_config=stated)
    message = refusal(folder, best_backend.traits)
    assert name in message and "--quantize" in message


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v3", {"quantization_config": FP8}),
        ("qwen2", {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 32}}),
        ("qwen2", {"quantization_config": FP8, "quantization": {"bits": 4, "group_size": 32}}),
        ("gemma", {"hidden_act": "gelu"}),
    ],
)
def test_what_mlx_lm_can_read_is_planned(tmp_path, best_backend, family, changes):
    checkpoint = open_checkpoint(config_alone(tmp_path, family, **changes), config_only=True)
    assert LoadPlan.alone(checkpoint, Options(), best_backend.traits).target.weights


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"hidden_act": "relu"}, 'hidden_act = "relu"'),
        ("llama", {"rope_scaling": {"rope_type": "novel"}}, 'rope_type = "novel"'),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping = null"),
        ("mixtral", {"head_dim": 32}, "head_dim = 32"),
        ("qwen3_next", {"layer_types": ["full_attention", *["linear_attention"] * 2]}, "layer_"),
        ("kimi_linear", {}, "its config lacks"),
        ("bloom", {}, "no family 'bloom'"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(tmp_path, best_backend, family, changes, cause):
    assert cause in refusal(config_alone(tmp_path, family, **changes), best_backend.traits)
