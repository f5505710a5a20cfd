"""`quickset pull`, `rm` and `models`, and `--offer all`, on a Hugging Face cache of their own."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants, snapshot_download
from typer.testing import CliRunner

from quickset_engine import Options
from quickset_engine.checkpoints import library, locating
from quickset_engine.host.finding import find_offered
from quickset_engine.loading import catalog
from quickset_server.cli import app

COMMIT = "0" * 40


@pytest.fixture
def store(tmp_path, monkeypatch, checkpoint):
    """Puts a repository in the cache, as a download would."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert not library.cached_repositories()

    def store(name, files="*"):
        entry = tmp_path / f"models--{name.replace('/', '--')}"
        for folder in "refs", "blobs", f"snapshots/{COMMIT}":
            (entry / folder).mkdir(parents=True, exist_ok=True)
        (entry / "refs" / "main").write_text(COMMIT)
        for file in Path(checkpoint()).glob(files):
            blob = shutil.copy(file, entry / "blobs")
            if not (link := entry / "snapshots" / COMMIT / file.name).exists():
                link.symlink_to(blob)
        return entry / "snapshots" / COMMIT

    return store


def run(*arguments, **options):
    return CliRunner().invoke(app, arguments, **options)


def test_pull_fetches_a_model_and_its_drafter(store, monkeypatch):
    def snapshot(name, **options):
        return snapshot_download(name, **options) if options["local_files_only"] else store(name)

    monkeypatch.setattr(locating, "snapshot_download", snapshot)
    monkeypatch.setattr(locating, "hf_hub_download", lambda name, file: store(name, file) / file)
    monkeypatch.setattr(catalog, "drafters_for", lambda _: ["maker/small"])
    result = run("pull", "maker/large")
    assert result.exit_code == 0, result.output
    assert [o.name for o in find_offered(Options(), ["all"], [])] == [
        "maker/large",
        "maker/small",
    ]


def test_only_whole_models_are_offered_and_listed(store):
    store("maker/whole")
    store("maker/begun", "config.json")
    assert [o.name for o in find_offered(Options(), ["all"], [])] == ["maker/whole"]
    listing = run("models").stdout
    assert "maker/whole" in listing
    assert "maker/begun" not in listing


def test_rm_names_what_it_deletes_and_asks(store):
    ours, copy = store("maker/model"), store("other/model")
    for answer in "n\n", "\n", "":
        result = run("rm", "maker/model", input=answer)
        assert result.exit_code == 1
        assert str(ours.parent.parent) in result.stdout
    assert "could be" in str(run("rm", "model", "-y").exception)
    assert "not in the" in str(run("rm", "maker/model", str(copy), "-y").exception)
    assert ours.exists()
    assert run("rm", "Maker/Model", input="y\n").exit_code == 0
    assert not ours.parent.parent.exists()
    assert (copy / "model.safetensors").exists()
