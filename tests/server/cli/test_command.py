"""`quickset serve` as a process: how it starts, fails to start, and ends."""

import shutil
import signal
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import tiny
from drafting import FIXTURES
from helpers import SMALL
from quickset_engine import LoadError
from quickset_engine.loading import catalog
from servers import QUICKSET, server_process

ROOT = Path(__file__).parents[3]


def failure(home, *flags):
    command = [*QUICKSET, "serve", "--home", home, "--kernels", "reference", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 1
    *progress, last = done.stderr.splitlines()
    assert all(" INFO " in line for line in progress), done.stderr
    return last


def test_a_missing_model_gets_one_line(home, tmp_path):
    line = failure(home, "--port", "0", "--model", tmp_path / "absent")
    assert line == f"quickset: {tmp_path}/absent is not a folder"


def test_a_drafter_that_does_not_fit_gets_one_line(home, checkpoint):
    drafter = FIXTURES / "dflash"
    line = failure(home, "--port", "0", "--model", checkpoint(), "--drafter", drafter)
    assert "does not fit" in line


def test_a_busy_port_gets_one_line(home, checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        line = failure(home, "--model", checkpoint(), "--port", port)
    assert f"port {port}: Address already in use" in line


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", "{", "config.json"),
        ("config.json", '{"model_type": "unheard_of"}', "unheard_of"),
        ("model.safetensors", None, "No safetensors"),
        ("model.safetensors", "rubbish", "weights"),
        ("tokenizer.json", "{", "tokenizer"),
    ],
)
def test_a_damaged_model_is_refused_with_the_cause(make_engine, tmp_path, file, content, cause):
    tiny.write_model(tmp_path)
    (tmp_path / file).unlink()
    if content:
        (tmp_path / file).write_text(content)
    with pytest.raises(LoadError, match=cause):
        make_engine(str(tmp_path))


def test_a_context_beyond_the_models_is_refused(make_engine, checkpoint):
    with pytest.raises(LoadError, match="is 2048, not 4096"):
        make_engine(checkpoint(), context=4096)


def test_auto_takes_the_known_partner_or_lookup(make_engine, checkpoint, tmp_path, monkeypatch):
    assert catalog.drafter_for("HuggingFaceTB/SmolLM2-1.7B-Instruct") == SMALL
    assert make_engine(checkpoint()).info.drafter == "lookup"
    model = shutil.copytree(checkpoint(), tmp_path / "Tiny-1B-8bit")
    for partner, outcome in (checkpoint(), checkpoint()), (str(tmp_path / "absent"), "lookup"):
        monkeypatch.setitem(catalog.ENTRIES, "Tiny-1B", {"drafters": [partner]})
        assert make_engine(str(model)).info.drafter == outcome


@pytest.mark.cpu_kernels
def test_without_a_compiler_the_server_stops_unless_the_reference_is_asked_for(
    checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setenv("CXX", "no-such-compiler")
    last = failure(tmp_path, "--model", checkpoint(), "--kernels", "auto")
    assert all(part in last for part in ("no-such-compiler", "g++", "--kernels reference"))
    env = {"QUICKSET_KERNELS": "reference", "QUICKSET_MODEL": checkpoint()}
    with server_process(tmp_path / "log", tmp_path, env=env | {"QUICKSET_CONTEXT": "99"}) as server:
        assert server.chat(max_tokens=3, seed=1).usage.completion_tokens == 3
        assert server.openai.models.list().data[0].max_model_len == 99


def test_the_real_model_end_to_end(home, best_backend, tmp_path):
    text = "The night ferry to the northern islands leaves from Pier 4 at half past nine."
    messages = [{"role": "user", "content": f"Repeat this sentence exactly: {text}"}]
    with server_process(tmp_path / "log", home, "--model", SMALL) as server:
        assert server.http.get("/health").json()["kernel_fallbacks"] == {}
        stream = server.chat(messages, temperature=0, max_tokens=40, stream=True)
        assert "northern islands" in "".join(c.choices[0].delta.content or "" for c in stream)
        rounds = server.metric("accepted_tokens_per_round_count")
        assert server.metric("accepted_tokens_per_round_sum") > 1.2 * rounds

        def sample(**fields):
            story = [{"role": "user", "content": "Tell me a story."}]
            return server.chat(story, max_tokens=20, **fields).choices[0].message.content

        assert sample(seed=3) == sample(seed=3)
        assert len({sample(seed=3), sample(seed=4), sample(), sample()}) == 4

        shutil.rmtree(home / "budgets")
        stream = server.chat(stream=True, max_tokens=60, extra_body={"ignore_eos": True})
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(30) == 0
        assert list((home / "budgets").glob("*.json"))


def test_the_wheel_serves_outside_the_checkout(home, best_backend, checkpoint, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("quickset-*-py3-none-any.whl")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    env = {"PYTHONPATH": str(site)}
    where = "import quickset_cpu as c, quickset_metal as m; print(c.__file__, m.__file__)"
    assert subprocess.check_output([sys.executable, "-c", where], env=env).count(b"/site/") == 2
    with server_process(tmp_path / "log", home, "--model", checkpoint(), env=env) as server:
        assert server.http.get("/health").json()["kernels"] == best_backend.name
        assert server.http.get("/").is_success and server.http.get("/page/chat.js").is_success
        assert server.chat(max_tokens=3, seed=1).usage.completion_tokens == 3
