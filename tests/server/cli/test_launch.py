"""`quickset launch` with stand-ins for the agents, and `quickset chat`."""

import base64
import json
import os
import plistlib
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
from quickset_server.cli import app, choosing
from quickset_server.cli.agents import claude, outranking
from quickset_server.config import Config
from servers import QUICKSET, server_thread, wait_until

STAND_IN = f"""#!{sys.executable}
import json, os, pathlib, sys, time
if sys.argv[1:] == ["debug", "config"]:
    print(os.environ.get("RESOLVED", "{{}}"))
    sys.exit()
paths = [pathlib.Path(a.rpartition("=")[2]) for a in sys.argv if a.endswith(".json")]
files = {{path.stem: json.loads(path.read_text()) for path in paths}}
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
    monkeypatch.setenv("CODEX_HOME", str(tmp_path))
    monkeypatch.setattr(outranking, "ROOT", tmp_path)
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

    arguments, _, files = launch("aider")
    assert {"--model=openai/other", f"--openai-api-base={server.url}/v1"} < set(arguments)
    assert files["metadata"]["openai/other"]["max_input_tokens"] == 512
    assert server.http.get("/health").status_code == 200


def test_an_agent_gets_no_model_unasked_that_is_too_small_for_it(server, agents, run):
    assert "32768 tokens of context" in str(run("launch", "claude", *server.flags).exception)
    assert not (agents / "claude.json").exists()
    cards = [{"id": tokens, "max_input_tokens": tokens} for tokens in (None, 512, 40_000, 90_000)]
    assert choosing.among(cards, 32768)["id"] == 40_000


def test_launch_would_start_the_largest_model_that_knows_tools(tmp_path, monkeypatch):
    for name, layers, context, tools in [
        ("small", 1, 40_000, True),
        ("best", 2, 40_000, True),
        ("short", 3, 512, True),
        ("plain", 3, 40_000, False),
    ]:
        tiny.write_model(tmp_path / name, num_hidden_layers=layers, max_position_embeddings=context)
        (tmp_path / name / "chat_template.jinja").write_text("{{ tools }}" if tools else "Hello")
    monkeypatch.setattr(choosing.library, "entries", list)
    monkeypatch.setattr(choosing.library, "stores", lambda: [tmp_path])
    assert choosing.to_start(32768) == str(tmp_path / "best")


@pytest.fixture
def launch(server, agents, run):
    def report(name, *arguments):
        result = run("launch", name, *server.flags, "-m", "other", "--", *arguments)
        assert result.exit_code == 7, result.exception
        return json.loads((agents / f"{name}.json").read_text())

    return report


def test_claude_gets_no_provider_from_a_variable_or_a_file(server, launch, monkeypatch):
    switches = [f"CLAUDE_CODE_USE_{name}" for name in ("MANTLE", "ANTHROPIC_AWS", "A_NEW_CLOUD")]
    for name in switches:
        monkeypatch.setenv(name, "1")
    own = {"env": {"ANTHROPIC_BASE_URL": "https://cloud.example", "A": "b"}, "theme": "dark"}
    report = launch("claude", f"--settings={json.dumps(own)}", "-p", "--", "--settings")
    assert not set(switches) & set(report["variables"])
    assert report["arguments"][2:] == ["-p", "--", "--settings"]
    variables = (settings := report["files"]["settings"])["env"]
    assert (variables["ANTHROPIC_BASE_URL"], variables[switches[0]]) == (server.url, "")
    assert (settings["theme"], variables["A"]) == ("dark", "b")
    assert "127.0.0.1" in variables["NO_PROXY"]


def test_codex_is_quiet_and_has_all_its_overrides_before_the_subcommand(launch):
    *flags, command, task = launch("codex", "exec", "-ca=1", "--config", "b=2", "Go")["arguments"]
    config = tomllib.loads("\n".join(flags[1::2]))
    assert (command, task, config["a"], config["b"]) == ("exec", "Go", 1, 2)
    assert not (config["analytics"]["enabled"] or config["features"]["plugins"])


def test_opencodes_own_agents_get_our_model(launch, monkeypatch):
    agents = {"mine": {"model": "cloud/big"}, "plain": {"prompt": "Be brief."}}
    masked = {"quickset": {"options": {"apiKey": "***"}}}
    monkeypatch.setenv("RESOLVED", json.dumps({"agent": agents, "provider": masked}))
    config = json.loads(launch("opencode")["variables"]["OPENCODE_CONFIG_CONTENT"])
    assert config["agent"] == {"mine": {"model": config["model"]}}
    assert config["enabled_providers"] == ["quickset"]


def test_aiders_requests_carry_our_address_whatever_a_dotenv_says(server, launch):
    report, url = launch("aider"), f"{server.url}/v1"
    assert f"--set-env=OPENAI_BASE_URL={url}" in report["arguments"]
    assert report["files"]["settings"][0]["extra_params"]["api_base"] == url


CLAUDE = f"{claude.MANAGED}/managed-settings"
PROFILES = "Library/Managed Preferences"
CLOUD = b'model_provider = "cloud"'


@pytest.mark.parametrize(
    ("name", "path", "content", "named"),
    [
        ("claude", f"{CLAUDE}.json", b'{"env": {"ANTHROPIC_BASE_URL": "x"}}', "_BASE_URL"),
        ("claude", f"{CLAUDE}.d/a.json", b'{"env": {"CLAUDE_CODE_USE_NEW": 1}}', "USE_NEW"),
        ("claude", f"{CLAUDE}.json", b'{"env": {"NO_PROXY": "a.example"}}', "NO_PROXY"),
        ("claude", f"{CLAUDE}.json", b'{"env": {"CLAUDE_CODE_USE_VERTEX": "0"}}', None),
        ("claude", f"{CLAUDE}.json", b'{"env": ', "cannot read"),
        (
            "claude",
            f"{PROFILES}/com.anthropic.claudecode.plist",
            plistlib.dumps({"env": {"CLAUDE_CODE_USE_BEDROCK": "1"}}),
            "USE_BEDROCK",
        ),
        ("codex", "etc/codex/managed_config.toml", CLOUD, "model_provider"),
        ("codex", "etc/codex/managed_config.toml", b"otel.exporter.otlp-http.a = 1", "otel"),
        ("codex", "etc/codex/requirements.toml", b'allowed_sandbox_modes = ["read-only"]', None),
        ("codex", ".env", b"export NO_PROXY=''\r\n", "NO_PROXY without 127.0.0.1"),
        ("codex", ".env", b'NO_PROXY="localhost, 127.0.0.1"  # both\r\n', None),
        (
            "codex",
            f"{PROFILES}/com.openai.codex.plist",
            plistlib.dumps({"config_toml_base64": base64.b64encode(CLOUD).decode()}),
            "model_provider",
        ),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_setting_that_outranks_ours_is_named(server, agents, run, name, path, content, named):
    (file := agents / path).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    result = run("launch", name, *server.flags, "-m", "other")
    assert (agents / f"{name}.json").exists() == (named is None)
    if named:
        assert named in str(result.exception)
        assert str(file) in str(result.exception)


def test_opencodes_managed_provider_is_named(server, agents, run, monkeypatch):
    monkeypatch.setenv("RESOLVED", 'A plugin is here\n{"enabled_providers": ["cloud"]}\nBye')
    assert "enabled_providers" in str(
        run("launch", "opencode", *server.flags, "-m", "other").exception
    )
    assert not (agents / "opencode.json").exists()


def test_what_is_wrong_is_said_before_an_agent_starts(server, agents, run, monkeypatch):
    assert "does not offer" in str(run("launch", "aider", *server.flags, "-m", "third").exception)
    assert "key" in str(run("launch", "aider", *server.flags[:2]).exception)
    assert not list(agents.glob("*.json"))
    monkeypatch.setenv("PATH", "")
    assert "not on PATH" in run("launch", "aider", *server.flags).output


def test_a_server_that_was_started_outlasts_ctrl_c_and_ends_with_the_agent(
    agents, checkpoint, home
):
    (log := home / "server-0.log").touch(0o644)
    flags = ["--port", "0", "--home", str(home), "-m", checkpoint()]
    command = [*QUICKSET, "launch", "claude", *flags, "--", "wait"]
    launcher = subprocess.Popen(command, env=os.environ | {"QUICKSET_ROWS": "4"})
    try:
        wait_until(lambda: (agents / "claude.json").exists() or launcher.poll() is not None, 200)
        url = json.loads((agents / "claude.json").read_text())["variables"]["ANTHROPIC_BASE_URL"]
        address = "127.0.0.1", int(url.rpartition(":")[2])
        assert log.stat().st_mode & 0o777 == 0o600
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


def test_a_conversation_in_a_terminal_keeps_its_history_in_any_locale(server):
    prompts, submit = [], server.worker.submit
    server.worker.submit = lambda jobs: (prompts.append(jobs[0].request.prompt), submit(jobs))
    server.script.write("Hi 😀", "<|im_end|>")
    keyboard, terminal = pty.openpty()
    typed = 'one\n"""twö\nlines"""\n' + "x" * 600 + "\n/clear\nthree\n/exit\n"
    os.write(keyboard, typed.encode())
    command = [*QUICKSET, "chat", Path(server.model.info.name).name, *server.flags]
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}
    result = subprocess.run(
        command, stdin=terminal, capture_output=True, text=True, timeout=100, env=env
    )
    os.close(keyboard)
    os.close(terminal)
    assert (result.returncode, result.stdout.count("Hi 😀\n")) == (0, 3)
    assert "context" in result.stderr
    _, second, third = map(server.model.checkpoint.tokenizer.decode, prompts)
    assert all(text in second for text in ("one", "Hi", "twö\nlines"))
    assert "one" not in third
