"""The settings file."""

import shutil

import pytest
from typer.testing import CliRunner

from quickset_server import ranks
from quickset_server.cli import app
from servers import server_thread

FILE = """
port = 11434
max-batch = 2
context = 300
model = "short"
memory = "2GB"
allow-origin = ["https://chat.example"]

[models.short]
source = "./weights"
aliases = ["gpt-4o-mini"]
context = 200
drafter = "none"
sampling = { temperature = 0.25, top_k = 7 }

[models.small]
source = "./weights"
quantize = 8
"""


@pytest.fixture
def configure(tmp_path, monkeypatch):
    def configure(text, *flags, **variables):
        (tmp_path / "settings.toml").write_text(text, "utf-8-sig", newline="\r\n")
        found = []
        monkeypatch.setattr(ranks, "serve", found.append)
        arguments = ["serve", "--config", str(tmp_path / "settings.toml"), *flags]
        result = CliRunner().invoke(app, arguments, env=variables)
        return found[0] if found else str(result.exception)

    return configure


def test_flags_beat_variables_which_beat_the_file(configure):
    config = configure(FILE, "--port", "1", QUICKSET_PORT="2", QUICKSET_MAX_BATCH="3")
    assert (config.port, config.engine.max_batch, config.engine.memory) == (1, 3, 2 * 10**9)
    assert config.allow_origins == ["https://chat.example"]
    assert config.settings[0].options == {"context": 200, "drafter": "none"}
    assert configure(FILE, "--context", "99").settings[0].options == {"drafter": "none"}


def test_each_model_gets_its_own_settings(configure, checkpoint, tmp_path, home):
    shutil.copytree(checkpoint(), tmp_path / "weights")
    with server_thread(configure(FILE, "--home", str(home)), scripted=False) as server:
        assert server.post(model="gpt-4o-mini", max_tokens=1).json()["model"] == "short"
        assert server.post(model="small", max_tokens=1).json()["model"] == "small"
        short, small = (server.worker.host.models[name] for name in ("short", "small"))
        assert (short.info.context, short.info.drafter, short.info.sampling.top_k) == (
            200,
            "none",
            7,
        )
        assert (small.info.context, small.info.drafter, small.checkpoint.bits) == (300, "lookup", 8)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("port =", "prot =", "line 2: prot: there is no such setting. Did you mean port?"),
        ("11434", "99999", "line 2: port: Input should be less than or equal to 65535"),
        ("11434", "true", "line 2: port: must be a string or a number"),
        ('"2GB"', '"lots"', "line 6: memory: 'lots' is not a size"),
        ('["https://chat.example"]', '[\n"chat",\n]', "line 7: allow-origin: 'chat' is not an"),
        ("aliases", "alias", "line 11: models.short.alias: there is no such setting. Did you"),
        ("200", '"long"', "line 12: models.short.context: Input should be a valid integer"),
        ("0.25", "-1", "line 14: models.short.sampling.temperature: temperature must be"),
        ("quantize = 8", "quantize = 7", "line 18: models.small.quantize: quantize must be"),
        ("max-batch = 2", "max-batch 2", "line 3"),
        ("max-batch = 2", "format = 2", "line 3: format: this release reads format 1"),
    ],
)
def test_a_mistake_is_named_with_its_line(configure, right, wrong, message):
    assert message in configure(FILE.replace(right, wrong))
