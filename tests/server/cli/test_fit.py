"""`quickset fit`, on folders that hold nothing but a config."""

import json
import runpy
from pathlib import Path

import pytest
from typer.testing import CliRunner

from quickset_engine import Engine, LoadError, Options
from quickset_engine.checkpoints import locating
from quickset_engine.loading import catalog
from quickset_server.cli import app
from quickset_server.config import Config
from quickset_server.runtime.worker import Worker

PAIR = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "qwen_pair.py"))
FOUR_BITS = {"quantization": {"bits": 4, "group_size": 64}}
LARGE = {"hidden_size": 5120, "intermediate_size": 17408, "num_attention_heads": 24}
LARGE |= {"linear_num_value_heads": 48, "tie_word_embeddings": False}


@pytest.fixture
def folders(tmp_path):
    configs = {"small": PAIR["target"]() | FOUR_BITS, "drafter": PAIR["drafter"]()}
    configs["large"] = PAIR["target"](64, **LARGE) | FOUR_BITS | {"tie_word_embeddings": False}
    for name, config in configs.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    return {name: str(tmp_path / name) for name in configs}


def fit(model, memory, *flags, backend="metal"):
    words = ["fit", model, "--memory", memory, "--backend", backend, "--json", *flags]
    result = CliRunner().invoke(app, words)
    assert result.stdout, result.exception
    return json.loads(result.stdout)


def test_a_mac_has_room_for_an_agents_context(folders):
    pair = fit(folders["small"], "10.3GB", "--drafter", folders["drafter"])
    assert pair["context"] >= 90_000
    assert pair["weights"] == pytest.approx(2.37e9 + 0.36e9, rel=0.03)
    assert pair["weights"] + pair["working"] + pair["caches"] == pair["memory"]
    assert fit(folders["small"], "5.15GB", "--drafter", "lookup")["context"] >= 16_000
    assert fit(folders["large"], "20.6GB", "--drafter", "lookup")["context"] >= 16_000


def test_eight_bits_nearly_double_the_context(folders):
    flags = folders["small"], "7GB", "--drafter", "lookup"
    wide, narrow = (fit(*flags, *more, backend="cpu") for more in ([], ["--kv-bits", "8"]))
    assert narrow["context"] >= 1.8 * wide["context"]


def test_auto_shrinks_or_drops_a_drafter_that_would_starve_the_context(
    folders, monkeypatch, caplog
):
    monkeypatch.setattr(catalog, "FALLBACK", None)
    monkeypatch.setattr(catalog, "sibling_for", lambda *_: None)
    monkeypatch.setattr(catalog, "drafters_for", lambda _: [folders["drafter"]])
    Path(folders["small"], "config.json").write_text(json.dumps(PAIR["target"]()))
    plans = [fit(folders["small"], f"{size}GB") for size in (20, 12, 10)]
    found = [(plan["drafter"], plan["drafter_bits"]) for plan in plans]
    assert found == [(folders["drafter"], None), (folders["drafter"], 4), ("lookup", None)]
    assert "Shrinking" in caplog.text
    assert "would cut the context" in caplog.text


def test_what_cannot_fit_is_refused_before_its_download(folders, home, monkeypatch):
    def fetch(_, config_only):
        return Path(folders["large"]) if config_only else pytest.fail("it began to download")

    monkeypatch.setattr(locating, "_fetch", fetch)
    with pytest.raises(LoadError, match=r"the weights take 15\.\d GB"):
        Engine("some/model", Options(home=home, memory=10**10))
    with pytest.raises(LoadError, match="the weights take"):
        Worker(Config(model="some/model", engine=Options(home=home, memory=10**10)))
    assert not fit(folders["large"], "10GB", "--drafter", "none")["fits"]


@pytest.mark.cpu_kernels
def test_the_plan_is_what_the_engine_then_gets(checkpoint, make_engine):
    model = checkpoint("qwen3_5", max_position_embeddings=10**6, hidden_size=256)
    planned = fit(model, "40MB", "--drafter", model, backend="cpu")["context"]
    engine = make_engine(model, memory=40 * 10**6, drafter=model, rows=4)
    assert engine.info.capacity == pytest.approx(planned, rel=0.03)
