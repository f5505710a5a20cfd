"""`quickset service`, with stand-ins for launchctl and systemctl."""

import os
import plistlib
import sys

import pytest
from typer.testing import CliRunner

from programs import free_port, listening, output_of
from quickset_server.cli import app, service
from quickset_server.config import Config
from servers import Client

STAND_IN = """#!/bin/sh
echo "$@" >> "$HOME/calls"
case "$*" in
  *bootstrap* | *restart*) touch "$HOME/up" ;;
  *bootout* | *disable*) rm -f "$HOME/up" ;;
  *print* | *is-active*) [ -f "$HOME/up" ] && echo "state = running" ;;
esac
"""


@pytest.fixture
def user(tmp_path, monkeypatch):
    (user := tmp_path / "a user").mkdir()
    for name in "launchctl", "systemctl":
        (tmp_path / name).write_text(STAND_IN)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(user))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return user


def run(*arguments):
    return CliRunner().invoke(app, ["service", *arguments])


@pytest.mark.parametrize("kind", [service.Launchd, service.Systemd])
def test_it_is_installed_watched_and_removed(user, monkeypatch, kind):
    monkeypatch.setattr(service, "manager", kind)
    assert run("install", "--prot", "1").exit_code == 2 and not kind().path.exists()
    assert "not installed" in run("status").output
    assert run("install", "--port", "11434").exit_code == run("status").exit_code == 0
    assert kind().path.stat().st_mode & 0o077 == 0 and b"11434" in kind().path.read_bytes()
    (user / "up").unlink()
    assert run("status").exit_code == 1
    assert run("uninstall").exit_code == 0 and not kind().path.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="systemd is Linux's")
def test_systemd_has_nothing_to_say_about_the_unit(user, monkeypatch):
    monkeypatch.setenv("QUICKSET_API_KEY", 'a"b%h')
    assert run("install", "--model", 'odd "$name"\nUser=root %h').exit_code == 0
    unit = service.Systemd().path
    assert "quickset" not in output_of("systemd-analyze", "verify", unit)
    assert r'"odd \"$$name\"\nUser=root %%h"' in unit.read_text()


def test_the_launch_agent_serves_and_stops_cleanly(user, monkeypatch, checkpoint, home):
    monkeypatch.setattr(service, "manager", service.Launchd)
    monkeypatch.setenv("QUICKSET_HOME", str(home))
    port = free_port()
    assert run("install", checkpoint(), "--port", str(port)).exit_code == 0
    agent = plistlib.loads(service.Launchd().path.read_bytes())
    assert agent["ExitTimeOut"] > Config.drain_s
    variables = os.environ | agent["EnvironmentVariables"]
    with listening(agent["ProgramArguments"], port, user / "log", variables) as job:
        assert Client(f"http://127.0.0.1:{port}").http.get("/health").status_code == 200
    assert job.returncode == 0  # or launchd would start it again
