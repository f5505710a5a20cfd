import logging
import re
import shutil

import pytest
from typer.testing import CliRunner

from helpers import SMALL
from quickset_engine import Sampling
from quickset_engine.checkpoints import open_checkpoint
from quickset_engine.loading import catalog
from quickset_engine.loading.ladder import candidates
from quickset_engine.sampling.settings import recommended
from quickset_server.cli import app


@pytest.mark.parametrize(
    ("model", "drafter"),
    [
        ("mlx-community/Qwen3.5-4B-4bit", "z-lab/Qwen3.5-4B-DFlash"),
        ("/models/qwen3.5-4b-mlx-8bit/", "z-lab/Qwen3.5-4B-DFlash"),
        ("qwen3.5-4b", "z-lab/Qwen3.5-4B-DFlash"),
        ("Qwen/Qwen3-4B", "deepseek-ai/dspark_qwen3_4b_block7"),
        ("lmstudio-community/Qwen3-4B-MLX-4bit", "deepseek-ai/dspark_qwen3_4b_block7"),
        ("mlx-community/Qwen3-4B-4bit-DWQ", "deepseek-ai/dspark_qwen3_4b_block7"),
        ("/models/qwen3_4b-mixed_4_6", "deepseek-ai/dspark_qwen3_4b_block7"),
        ("/hub/models--Qwen--Qwen3-8B-AWQ/snapshots/0a1b", "deepseek-ai/dspark_qwen3_8b_block7"),
        ("mlx-community/gpt-oss-20b-MXFP4-Q8", "z-lab/gpt-oss-20b-DFlash"),
        ("Qwen/Qwen3-4B-Base", None),
        ("Qwen/Qwen3-4B-Instruct-2507", None),
        ("mlx-community/DeepSeek-R1-0528-Qwen3-8B-4bit", None),
        ("someone/Qwen3.5-4B-abliterated-4bit", None),
        ("/models/Qwen3-4B/my-tune", None),
        ("meta-llama/Llama-3.1-8B", None),
        ("someone/Qwen3-8Bx2", None),
        ("smollm2-135m", None),
    ],
)
def test_any_quantisation_finds_its_drafter(model, drafter):
    assert catalog.drafter_for(model) == drafter


def test_the_catalog_is_consistent():
    for name, entry in catalog.ENTRIES.items():
        assert entry.keys() <= {"short", "repository", "drafters", "preset"}
        for alias in name, entry.get("short", name), entry.get("repository", name):
            assert catalog.drafters_for(alias) == entry.get("drafters", [])
            assert bool(catalog.preset_for(alias)) == ("preset" in entry)
    assert {*catalog.MODELS.values(), *catalog._DATA["siblings"]} <= catalog.SIZES.keys()


def shape(model_type, layers, width, inner, vocab, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner}
    return {"model_type": model_type, "vocab_size": vocab} | sizes | more


QWEN3_8B, QWEN3_SMALL = shape("qwen3", 36, 4096, 12288, 151936), "mlx-community/Qwen3-0.6B-4bit"
SPARSE = {"num_experts_per_tok": 8, "moe_intermediate_size": 768}


@pytest.mark.parametrize(
    ("name", "config", "ladder"),
    [
        ("Qwen3-8B-4bit", QWEN3_8B, ["deepseek-ai/dspark_qwen3_8b_block7", QWEN3_SMALL, SMALL]),
        ("DeepSeek-R1-0528-Qwen3-8B", QWEN3_8B, [QWEN3_SMALL, SMALL]),
        ("Qwen3-30B-A3B-Base", shape("qwen3_moe", 48, 2048, 6144, 151936, **SPARSE), [SMALL]),
        ("Llama-3.2-3B", shape("llama", 28, 3072, 8192, 128256), [SMALL]),
        ("phi-4", shape("phi3", 40, 5120, 17920, 100352), [SMALL]),
        ("gemma-3n", shape("gemma3n", 35, 2048, [16384] * 35, 1), [SMALL]),
        ("SmolLM2-360M", shape("llama", 32, 960, 2560, 49152), []),
        ("odd", {"model_type": "odd"}, []),
    ],
)
def test_the_ladder_needs_only_a_config(name, config, ladder):
    assert candidates(name, config) == ladder


def test_auto_takes_the_best_that_loads(make_engine, checkpoint, tmp_path, monkeypatch, caplog):
    ladder = [str(tmp_path / "absent"), checkpoint(noise=0.1), checkpoint()]
    monkeypatch.setitem(catalog.ENTRIES, "Tiny-1B", {"drafters": ladder, "preset": "qwen3"})
    model = shutil.copytree(checkpoint(), tmp_path / "tiny-1b-4bit")
    with caplog.at_level(logging.INFO):
        info = make_engine(str(model), rows=4).info
    assert info.drafter == ladder[1]
    assert f"Not drafting with {ladder[0]}" in caplog.text
    assert re.search(f"Drafting with {ladder[1]}.* MB.*--drafter", caplog.text)
    assert info.sampling == Sampling(temperature=0.6, top_p=0.95, top_k=20)


@pytest.mark.parametrize(
    ("stated", "expected"),
    [({"eos_token_id": 2}, {"top_k": 20, "top_p": 0.95}), ({"top_k": 5}, {"top_k": 5})],
)
def test_a_preset_yields_to_the_checkpoints_own_sampling(stated, expected):
    preset = catalog.preset_for("qwen3.5-4b")
    assert recommended(stated, preset) == Sampling(
        temperature=1.0, presence_penalty=1.5, **expected
    )


def test_the_default_model_suits_the_machine():
    assert catalog.default_model("darwin", "arm64") == "mlx-community/Qwen3.5-4B-4bit"
    for machine in ("linux", "x86_64"), ("linux", "aarch64"), ("darwin", "x86_64"):
        assert catalog.default_model(*machine) == "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def test_a_short_name_loads_its_repository():
    checkpoint = catalog.find("SmolLM2-135M")
    assert checkpoint.path == open_checkpoint(SMALL).path
    assert catalog.SIZES[SMALL][:2] == (checkpoint.weight_bytes, True)


def test_models_lists_names_drafters_and_sizes():
    result = CliRunner().invoke(app, ["models"])
    assert result.exit_code == 0
    lines = [line.split() for line in result.output.splitlines() if line]
    rows = {words[0]: words[1:] for words in lines}
    fits = {name: rows[name].pop(rows[name][0] == "*") for name in catalog.MODELS}
    assert fits["smollm2-135m"] == "8192"
    assert fits["qwen3-4b"] in ("yes", "no") or fits["qwen3-4b"].isdecimal()
    assert rows.keys() > catalog.MODELS.keys()
    assert rows["smollm2-135m"] == ["269.1", "MB", SMALL, "lookup"]
    assert rows["qwen3.5-4b"][-3:] == ["z-lab/Qwen3.5-4B-DFlash", "~1.3", "GB"]
    assert [catalog.MODELS[name] for name in catalog.MODELS if "*" in rows[name]] == [
        catalog.DEFAULT_MODEL
    ]
