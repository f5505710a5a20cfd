"""`quickset service`, which has launchd or systemd keep a server running for this user."""

import os
import plistlib
import shlex
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

import typer
from platformdirs import user_config_path

from ..serving import StartError

STOP_S = 40  # running requests get 20 s to finish, and then the caches are saved
INHERITED = "QUICKSET_", "HF_", "OLLAMA_MODELS", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "PATH", "CXX"

commands = typer.Typer(help="Keep a server running, from login on.", no_args_is_help=True)


class Manager(ABC):
    path: Path
    logs: str  # the command that shows them

    @abstractmethod
    def describe(self, command: Sequence[str], variables: Mapping[str, str]) -> bytes: ...

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def stop(self) -> None: ...

    @abstractmethod
    def is_running(self) -> bool: ...


class Launchd(Manager):
    def __init__(self) -> None:
        self._label, self._domain = "local.quickset", f"gui/{os.getuid()}"
        self.path = Path.home() / f"Library/LaunchAgents/{self._label}.plist"
        self._log = Path.home() / "Library/Logs/quickset.log"
        self.logs = f"tail -f {shlex.quote(str(self._log))}"

    def describe(self, command: Sequence[str], variables: Mapping[str, str]) -> bytes:
        agent = {
            "Label": self._label,
            "ProgramArguments": list(command),
            "EnvironmentVariables": dict(variables),
            "WorkingDirectory": str(Path.cwd()),
            **dict.fromkeys(["StandardOutPath", "StandardErrorPath"], str(self._log)),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ProcessType": "Interactive",  # any other type has its CPU and I/O throttled
            "ExitTimeOut": STOP_S,
        }
        return plistlib.dumps(agent)

    def start(self) -> None:
        self.stop()
        _run("launchctl", "bootstrap", self._domain, str(self.path))

    def stop(self) -> None:
        """launchd refuses to start it again for as long as it still lists it."""
        name, until = f"{self._domain}/{self._label}", time.monotonic() + STOP_S + 5
        _run("launchctl", "bootout", name, must_succeed=False)
        while _run("launchctl", "print", name, must_succeed=False) and time.monotonic() < until:
            time.sleep(0.2)

    def is_running(self) -> bool:
        report = _run("launchctl", "print", f"{self._domain}/{self._label}", must_succeed=False)
        return "state = running" in report


class Systemd(Manager):
    def __init__(self) -> None:
        self.path = user_config_path("systemd") / "user/quickset.service"
        self.logs = "journalctl --user -fu quickset"

    def describe(self, command: Sequence[str], variables: Mapping[str, str]) -> bytes:
        lines = [
            "[Unit]",
            "Description=Quickset",
            "[Service]",
            "Type=exec",
            f"ExecStart={' '.join(map(_quoted, command))}".replace("$", "$$"),
            f"WorkingDirectory={Path.cwd()}".replace("%", "%%"),
            *(f"Environment={_quoted(f'{name}={value}')}" for name, value in variables.items()),
            "Restart=on-failure",
            "RestartSec=10",
            f"TimeoutStopSec={STOP_S}",
            "[Install]",
            "WantedBy=default.target",
        ]
        return os.fsencode("\n".join(lines) + "\n")

    def start(self) -> None:
        for action in ("daemon-reload",), ("enable", "quickset"), ("restart", "quickset"):
            _run("systemctl", "--user", *action)

    def stop(self) -> None:
        _run("systemctl", "--user", "disable", "--now", "quickset", must_succeed=False)

    def is_running(self) -> bool:
        return bool(_run("systemctl", "--user", "is-active", "quickset", must_succeed=False))


def manager() -> Manager:
    return Launchd() if sys.platform == "darwin" else Systemd()


@commands.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def install(command: typer.Context) -> None:
    """Start a server now and at each login. It takes the arguments of `quickset serve`."""
    root, own = command.find_root(), manager()
    serve = root.command.commands["serve"]  # type: ignore[attr-defined]
    serve.make_context("serve", list(command.args), parent=root)  # a mistake shows now
    program = [sys.executable, "-P", "-m", "quickset_server", "serve", *command.args]
    variables = {name: value for name, value in os.environ.items() if name.startswith(INHERITED)}
    own.path.parent.mkdir(parents=True, exist_ok=True)
    own.path.touch()
    own.path.chmod(0o600)  # it may hold a key
    own.path.write_bytes(own.describe(program, variables))
    own.start()
    typer.echo(f"Installed {own.path}. `{own.logs}` shows its log")


@commands.command()
def status() -> None:
    """Say whether the service runs. The exit status is 0 only if it does."""
    if not (own := manager()).path.exists():
        sys.exit("The service is not installed. `quickset service install` installs it")
    is_running = own.is_running()
    typer.echo(f"The service {'runs' if is_running else 'has stopped'}. `{own.logs}` shows its log")
    raise typer.Exit(int(not is_running))


@commands.command()
def uninstall() -> None:
    """Stop the service and remove it. Models and caches stay."""
    if not (own := manager()).path.exists():
        sys.exit("The service is not installed")
    own.stop()
    own.path.unlink()
    typer.echo(f"Removed {own.path}")


def _quoted(word: str) -> str:
    """Write a word as systemd reads it, whatever it holds."""
    for special, escape in ("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("%", "%%"):
        word = word.replace(special, escape)
    return f'"{word}"'


def _run(*command: str, must_succeed: bool = True) -> str:
    """Return its output, which is empty if it has failed."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        raise StartError(f"cannot run {command[0]}: {error.strerror}") from error
    if done.returncode and must_succeed:
        raise StartError(f"`{shlex.join(command)}` failed: {done.stderr.strip()}")
    return "" if done.returncode else done.stdout
