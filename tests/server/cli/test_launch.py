"""`quickset launch` with stand-ins for the agents, and `quickset chat`."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

import tiny
from quickset_engine import Options
from quickset_server.cli import app
from quickset_server.config import Config
from servers import QUICKSET, server_thread, wait_until

STAND_IN = f"""#!{sys.executable}
import json, os, pathlib, sys, time
files = [pathlib.Path(a.partition("=")[2]).read_text() for a in sys.argv if "-file=" in a]
report = {{"arguments": sys.argv[1:], "variables": dict(os.environ), "files": files}}
pathlib.Path(__file__ + ".part").write_text(json.dumps(report))
os.rename(__file__ + ".part", __file__ + ".json")
time.sleep(60 * ("wait" in sys.argv))
sys.exit(7)
"""


@pytest.fixture(scope="module")
def server(checkpoint, home, tmp_path_factory):
    other = tiny.write_model(tmp_path_factory.mktemp("shelf") / "other", seed=1)
    options = Options(home=home, rows=4, context=512)
    config = Config(model=checkpoint(), engine=options, offer=[other], api_key="secret")
    with server_thread(config) as server:
        server.script.write("Hi", "<|im_end|>")
        server.flags = ["--port", server.url.rpartition(":")[2], "--api-key", "secret"]
        yield server


@pytest.fixture
def agents(tmp_path, monkeypatch):
    for name in "claude", "codex", "opencode", "aider":
        (tmp_path / name).write_text(STAND_IN)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return tmp_path


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return lambda *arguments, **options: CliRunner().invoke(app, arguments, **options)


def test_each_agent_gets_the_address_the_model_and_its_context(server, agents, run, monkeypatch):
    def launch(name):
        result = run("launch", name, *server.flags, "-m", "other", "--", "-m", "a b", "--help")
        assert result.exit_code == 7, result.output
        report = json.loads((agents / f"{name}.json").read_text())
        assert report["arguments"][-3:] == ["-m", "a b", "--help"]
        assert "secret" not in str(report["arguments"])
        return report["arguments"][:-3], report["variables"], report["files"]

    monkeypatch.setenv("ANTHROPIC_API_KEY", "paid")
    _, variables, _ = launch("claude")
    keys = "ANTHROPIC_BASE_URL ANTHROPIC_AUTH_TOKEN ANTHROPIC_MODEL CLAUDE_CODE_MAX_CONTEXT_TOKENS"
    assert [variables[key] for key in keys.split()] == [server.url, "secret", "other", "512"]
    assert "ANTHROPIC_API_KEY" not in variables

    arguments, variables, _ = launch("codex")
    config = tomllib.loads("\n".join(arguments[1::2]))
    provider = config["model_providers"][config["model_provider"]]
    assert (config["model"], config["model_context_window"]) == ("other", 512)
    assert (provider["base_url"], variables[provider["env_key"]]) == (f"{server.url}/v1", "secret")

    config = json.loads(launch("opencode")[1]["OPENCODE_CONFIG_CONTENT"])
    provider = config["provider"]["quickset"]
    assert (config["model"], provider["options"]["baseURL"]) == (
        "quickset/other",
        f"{server.url}/v1",
    )
    assert provider["models"]["other"]["limit"]["context"] == 512

    arguments, _, (metadata,) = launch("aider")
    assert {"--model=openai/other", f"--openai-api-base={server.url}/v1"} < set(arguments)
    assert json.loads(metadata)["openai/other"]["max_input_tokens"] == 512
    assert server.http.get("/health").status_code == 200


def test_what_is_wrong_is_said_before_an_agent_starts(server, agents, run, monkeypatch):
    assert "does not offer" in str(run("launch", "aider", *server.flags, "-m", "third").exception)
    assert "key" in str(run("launch", "aider", *server.flags[:2]).exception)
    assert not list(agents.glob("*.json"))
    monkeypatch.setenv("PATH", "")
    assert "not on PATH" in run("launch", "aider", *server.flags).output


def test_a_server_that_was_started_outlasts_ctrl_c_and_ends_with_the_agent(
    agents, checkpoint, home
):
    flags = ["--port", "0", "--home", str(home), "-m", checkpoint()]
    command = [*QUICKSET, "launch", "claude", *flags, "--", "wait"]
    launcher = subprocess.Popen(command, env=os.environ | {"QUICKSET_ROWS": "4"})
    try:
        wait_until(lambda: (agents / "claude.json").exists() or launcher.poll() is not None, 200)
        url = json.loads((agents / "claude.json").read_text())["variables"]["ANTHROPIC_BASE_URL"]
        address = "127.0.0.1", int(url.rpartition(":")[2])
        launcher.send_signal(signal.SIGINT)
        socket.create_connection(address).close()
    finally:
        launcher.terminate()
    assert launcher.wait(60) == 128 + signal.SIGTERM
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


def test_piped_input_is_answered_once(server, run):
    result = run("chat", *server.flags, input="Hello\n")
    assert (result.exit_code, result.stdout) == (0, "Hi\n")
    result = run("chat", *server.flags, input="Hello " * 200)
    assert result.exit_code == 1
    assert "context" in result.output
    assert "empty" in run("chat", *server.flags, input="\n").output


def test_a_conversation_in_a_terminal_keeps_its_history(server):
    prompts, submit = [], server.worker.submit
    server.worker.submit = lambda jobs: (prompts.append(jobs[0].request.prompt), submit(jobs))
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b'one\n"""two\nlines"""\n' + b"x" * 600 + b"\n/clear\nthree\n/exit\n")
    command = [*QUICKSET, "chat", Path(server.model.info.name).name, *server.flags]
    result = subprocess.run(command, stdin=terminal, capture_output=True, text=True, timeout=100)
    os.close(keyboard)
    os.close(terminal)
    assert (result.returncode, result.stdout.count("Hi\n")) == (0, 3)
    assert "context" in result.stderr
    _, second, third = map(server.model.checkpoint.tokenizer.decode, prompts)
    assert all(text in second for text in ("one", "Hi", "two\nlines"))
    assert "one" not in third
