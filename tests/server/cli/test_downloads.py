"""`quickset pull`, `rm` and `models`, and `--offer`, with a hub and a cache of their own."""

import json
import shutil
import signal
import threading
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from huggingface_hub import constants, scan_cache_dir, snapshot_download
from typer.testing import CliRunner

import hubs
import tiny
from conversations import OPEN_REPLY, message, turn
from ggufs import write_gguf
from helpers import find_models
from quickset_engine import Engine, LoadError, Options
from quickset_engine.backends import machine
from quickset_engine.cache import usage
from quickset_engine.checkpoints import hub as hub_module
from quickset_engine.checkpoints import open_checkpoint, transfer
from quickset_engine.loading import catalog
from quickset_server.cli import app
from servers import wait_until

ENCODERS = Path(__file__).parents[2] / "fixtures" / "encoders"
WEIGHTS = "model.safetensors"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with hubs.serving() as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(transfer, "PART_BYTES", 50_000)
        monkeypatch.setattr(transfer, "PAUSE_S", 0)
        monkeypatch.setenv("QUICKSET_HOME", str(tmp_path / "home"))
        yield hub


@pytest.fixture
def old(checkpoint):
    return Path(checkpoint())


@pytest.fixture
def new(checkpoint):
    return Path(checkpoint(noise=0.1))


def run(*arguments, **options):
    return CliRunner().invoke(app, arguments, **options)


def pull(name):
    result = run("pull", name, "--drafter", "none")
    assert result.exit_code == 0, result.exception
    return result


def weights(model):
    return (open_checkpoint(str(model)).path / WEIGHTS).read_bytes()


def offered(*names):
    with TemporaryDirectory() as folder:
        _, *others = find_models(tiny.write_model(folder), Options(), names)
    return [(model.name, model.kind) for model in others]


def downloaded():
    lines = run("models").stdout.partition("DOWNLOADED")[2].splitlines()
    return [tuple(line.split()[:2]) for line in lines if "/" in line]


def remains():
    return list(Path(constants.HF_HUB_CACHE).glob("*/blobs/*.incomplete"))


def config_of(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    return {"config.json": json.dumps(config).encode()}


def interrupt(hub, name, offset):
    """Pull until the hub stalls at an offset, and press Ctrl-C."""

    def arrived():
        with suppress(FileNotFoundError):
            return hub.stalled.is_set() and sum(p.stat().st_size for p in remains()) == offset

    def press():
        try:
            wait_until(arrived)
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    hub.stall_at, before = offset, set(threading.enumerate())
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press, daemon=True).start()
    try:
        assert run("pull", name, "--drafter", "none").exit_code == 130
    finally:
        signal.signal(signal.SIGINT, handler)
    assert all(thread.daemon for thread in set(threading.enumerate()) - before)
    hub.stall_at, hub.sent = None, 0


def test_pull_fetches_and_updates_a_model_and_its_drafter(hub, old, new, monkeypatch):
    monkeypatch.setattr(catalog, "drafters_for", lambda _: ["maker/small"])
    for folder in old, new:
        for name in "maker/large", "maker/small":
            hub.publish(name, folder)
        assert run("pull", "maker/large").exit_code == 0
        hub.requests.clear()
        assert weights("maker/large") == weights("maker/small") == weights(folder)
        assert offered("all") == [("maker/large", "language"), ("maker/small", "language")]
        assert not hub.requests
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings
    assert weights(snapshot_download("maker/large", local_files_only=True)) == weights(new)


def test_pull_fetches_nothing_twice_and_works_offline(hub, old, monkeypatch, caplog):
    hub.publish("maker/model", old)
    pull("maker/model")
    hub.publish("maker/model", old, **{"generation_config.json": b'{"top_k": 3}'})
    pull("maker/model")
    assert hub.sent == len(weights(old))
    assert "top_k" in (open_checkpoint("maker/model").path / "generation_config.json").read_text()
    hub.refs.clear()
    pull("maker/model")
    assert "Using the copy in the cache" in caplog.text


def test_a_pull_stops_at_once_is_listed_and_resumes(hub, old):
    hub.publish("maker/model", old)
    size = len(weights(old))
    interrupt(hub, "maker/model", stop := size * 7 // 10)
    assert downloaded() == [("maker/model", "partial")]
    assert not offered("all")
    pull("maker/model")
    assert hub.sent == size - stop
    assert weights("maker/model") == weights(old)
    assert not remains()


def test_an_update_that_stops_leaves_the_old_model(hub, old, new):
    hub.publish("maker/model", old)
    pull("maker/model")
    hub.publish("maker/model", new)
    interrupt(hub, "maker/model", 70_000)
    hub.requests.clear()
    assert weights("maker/model") == weights(old)
    assert not [path for path in hub.requests if path.startswith("/api/")]
    assert run("rm", "maker/model", "-y").exit_code == 0
    assert not remains()


def test_the_remains_of_an_outdated_commit_go(hub, old, new):
    hub.publish("maker/model", old)
    interrupt(hub, "maker/model", 70_000)
    hub.publish("maker/model", new)
    pull("maker/model")
    assert weights("maker/model") == weights(new)
    assert not remains()


@pytest.mark.parametrize("fault", [{"drop_at": 70_000}, {"has_ranges": False}])
def test_a_download_survives_a_poor_server(hub, old, fault):
    hub.publish("maker/model", old)
    vars(hub).update(fault)
    assert weights("maker/model") == weights(old)
    assert not remains()


def test_wrong_bytes_never_become_a_model(hub, old):
    hub.publish("maker/model", old)
    hub.garbles = True
    assert "wrong checksum" in str(run("pull", "maker/model").exception)
    hub.garbles = False
    assert weights("maker/model") == weights(old)


@pytest.mark.filterwarnings("ignore:Not enough free disk space")
def test_a_full_disk_is_seen_before_the_download(hub, old, monkeypatch):
    hub.publish("maker/model", old)
    space = shutil.disk_usage(old)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: space)
    assert "are free. Make room" in str(run("pull", "maker/model").exception)
    assert not hub.sent


def test_only_the_shards_of_the_index_are_downloaded(hub, old):
    index = {"weight_map": {"a": "part-1.safetensors"}}
    files = {WEIGHTS: None, f"{WEIGHTS}.index.json": json.dumps(index).encode()}
    files |= {"part-1.safetensors": weights(old), "consolidated.safetensors": b"other"}
    hub.publish("maker/model", old, **files, **{"model-00001-of-00002.safetensors": b"old"})
    assert open_checkpoint("maker/model").weight_bytes == hub.sent == len(weights(old))


def test_a_revision_is_served_as_named(hub, old, new):
    hub.publish("maker/model", old)
    commit = hub.publish("maker/model", new, "v2")
    address = "https://huggingface.co/maker/model"
    assert weights(f"{address}/tree/v2") == weights(new)
    assert downloaded() == [("maker/model@v2", "language")]
    (alone,) = find_models(f"{address}/tree/v2", Options())
    assert (alone.name, weights(alone.source)) == ("maker/model", weights(new))
    for name in f"{address}/blob/v2/config.json", "maker/model@v2", f"maker/model@{commit}":
        assert weights(name) == weights(new)
    for name in f"{address}/", f"{address}?library=mlx", " maker/model/":
        assert weights(name) == weights(old)
    assert [name for name, _ in offered("all")] == ["maker/model", "maker/model@v2"]
    for wrong, cause in ("/tree/v3", "no branch, tag or commit v3"), ("/tree/v2/4bit", "folder"):
        with pytest.raises(LoadError, match=cause):
            open_checkpoint(address + wrong)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"architectures": ["LlamaForTokenClassification"]}, "token classifier"),
        ({"model_type": "bert", "architectures": ["BertModel"]}, "how to pool"),
    ],
)
def test_what_cannot_be_served_is_refused_before_its_download(hub, old, changes, cause):
    hub.publish("maker/model", old, **config_of(old, **changes))
    assert cause in str(run("pull", "maker/model").exception)
    for start in lambda: offered("maker/model"), lambda: find_models("maker/model", Options()):
        with pytest.raises(LoadError, match=cause):
            start()
    assert not hub.sent
    assert not downloaded()


def test_a_drafter_and_a_model_that_is_too_large_may_be_pulled(hub, old, monkeypatch):
    monkeypatch.setattr(machine, "safe_memory", lambda: 10**5)
    hub.publish("maker/drafter", old, **config_of(old, architectures=["DFlashDraftModel"]))
    hub.publish("maker/model", old)
    assert "cannot be served alone" in pull("maker/drafter").stdout
    assert "does not fit" in run("pull", "maker/model", "--drafter", "none").stdout
    assert downloaded() == [("maker/drafter", "other"), ("maker/model", "language")]


@pytest.mark.parametrize("is_listed", [True, False])
def test_an_embedder_that_transformers_cached_gets_its_pooling(hub, is_listed):
    hub.publish("maker/embedder", ENCODERS / "bert")
    folder = snapshot_download("maker/embedder", ignore_patterns=["*/*", "modules.json"])
    if not is_listed:  # as when the files were fetched one by one
        shutil.rmtree(Path(folder).parents[1] / "trees")
    assert not offered("all")
    assert offered("maker/embedder") == offered("all") == [("maker/embedder", "embedding")]


def test_rm_names_what_it_deletes_and_asks(hub, old):
    for name in "maker/model", "other/model":
        hub.publish(name, old)
    ours, copy = open_checkpoint("maker/model").path, open_checkpoint("other/model").path
    for answer in "n\n", "\n", "":
        result = run("rm", "maker/model", input=answer)
        assert result.exit_code == 1
        assert str(ours.parent.parent) in result.stdout
    assert "could be" in str(run("rm", "model", "-y").exception)
    assert "not in the" in str(run("rm", "maker/model", str(copy), "-y").exception)
    assert "one revision" in str(run("rm", "maker/model@v2", "-y").exception)
    assert ours.exists()
    (ours / WEIGHTS).resolve().unlink()  # the hub's own scan skips such an entry
    assert run("rm", "Maker/Model", input="y\n").exit_code == 0
    assert not ours.parent.parent.exists()
    assert (copy / WEIGHTS).exists()


def test_rm_deletes_the_models_conversations(hub, old, home, tmp_path):
    (own := tmp_path / "elsewhere").mkdir()
    (own / "kernels").symlink_to(home / "kernels")
    for name in "maker/model", "maker/model-2":
        hub.publish(name, old)
        engine = Engine(name, Options(home=own, disk_cache=1 << 30, drafter="none"))
        turn(engine, message(0, 400) + OPEN_REPLY)
        engine.save()
    assert len(usage.usage(own)) == 2
    assert run("rm", "model", "-y", "--home", str(own)).exit_code == 0
    assert [one.model for one in usage.usage(own)] == ["maker/model-2"]


def test_a_quantisation_is_pulled_listed_and_deleted_alone(hub, tmp_path, monkeypatch):
    for kind in "Q4_0", "Q8_0":
        write_gguf(tmp_path / f"files/model-{kind}.gguf", kind=kind)
    write_gguf(tmp_path / "files/F16/model-F16.gguf", kind="F16", split_max_tensors=12)
    write_gguf(tmp_path / "files/odd-Q5_0.gguf", changes={"architecture": "rwkv7"})
    hub.publish("maker/model-GGUF", tmp_path / "files")
    monkeypatch.setattr(hub_module, "HEADER_BYTES", 10_000)
    assert "Q4_0, " in str(run("pull", "maker/model-GGUF:Q2_K").exception)
    assert "rwkv7" in str(run("pull", "maker/model-GGUF:Q5_0").exception)
    assert run("fit", "maker/model-GGUF:Q4_0", "--drafter", "none").exit_code == 0
    assert hub.sent == 20_000 and not downloaded()
    for name in "hf.co/maker/model-GGUF:q4_0", "maker/model-GGUF:F16", "maker/model-GGUF":
        pull(name)
    names = [f"maker/model-GGUF:{kind}" for kind in ("F16", "Q4_0", "Q8_0")]
    assert downloaded() == offered("all") == [(name, "language") for name in names]
    hub.requests.clear()
    assert open_checkpoint("maker/model-GGUF").name == names[2] and not hub.requests
    assert run("rm", "-y", names[0], names[2]).exit_code == 0
    assert downloaded() == [(names[1], "language")]
    assert len(list(Path(constants.HF_HUB_CACHE).glob("*/blobs/*"))) == 1
