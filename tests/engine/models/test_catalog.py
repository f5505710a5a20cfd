import pytest
from typer.testing import CliRunner

from helpers import SMALL
from quickset_engine.models import Checkpoint, catalog
from quickset_server.cli import app


@pytest.mark.parametrize(
    ("model", "drafter"),
    [
        ("mlx-community/Qwen3.5-4B-4bit", "z-lab/Qwen3.5-4B-DFlash"),
        ("/models/qwen3.5-4b-mlx-8bit/", "z-lab/Qwen3.5-4B-DFlash"),
        ("qwen3.5-4b", "z-lab/Qwen3.5-4B-DFlash"),
        ("Qwen/Qwen3-4B", "deepseek-ai/dspark_qwen3_4b_block7"),
        ("Qwen/Qwen3-14B", None),
        ("someone/Qwen3-8Bx2", None),
        ("smollm2-135m", None),
    ],
)
def test_any_quantisation_finds_its_drafter(model, drafter):
    assert catalog.drafter_for(model) == drafter


def test_the_default_model_suits_the_machine():
    assert catalog.default_model("darwin", "arm64") == "mlx-community/Qwen3.5-4B-4bit"
    for machine in ("linux", "x86_64"), ("linux", "aarch64"), ("darwin", "x86_64"):
        assert catalog.default_model(*machine) == "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def test_a_short_name_loads_its_repository():
    checkpoint = Checkpoint("SmolLM2-135M")
    assert checkpoint.folder == Checkpoint(SMALL).folder
    assert catalog.SIZES[SMALL] == (checkpoint.weight_bytes, True)


def test_models_lists_names_drafters_and_sizes():
    result = CliRunner().invoke(app, ["models"])
    assert result.exit_code == 0
    rows = {line.split()[0]: line.split()[1:] for line in result.output.splitlines() if line}
    assert rows.keys() > catalog.MODELS.keys()
    assert rows["smollm2-135m"] == ["269.1", "MB", SMALL, "lookup"]
    assert rows["qwen3.5-4b"][-3:] == ["z-lab/Qwen3.5-4B-DFlash", "~1.3", "GB"]
    assert [catalog.MODELS[name] for name in catalog.MODELS if "*" in rows[name]] == [
        catalog.DEFAULT_MODEL
    ]
