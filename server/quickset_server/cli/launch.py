"""`quickset launch`."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

import typer

from ..config import Config
from . import options as flags
from .agents import AGENTS, Run
from .local import endpoint
from .settings import ConfigFile

Name = Annotated[Literal["claude", "codex", "opencode", "aider"], typer.Argument(metavar="AGENT")]
Arguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="ARGS", help="For the agent, after --.", show_default=False),
]


def launch(
    command: typer.Context,
    name: Name,
    arguments: Arguments = None,
    model: flags.WantedModel = None,
    host: flags.ServerHost = Config.host,
    port: flags.ServerPort = Config.port,
    api_key: flags.ServerKey = None,
    api_key_file: flags.ApiKeyFile = None,
    home: flags.Home = None,
    config: ConfigFile = None,
) -> None:
    """Run claude, codex, opencode or aider on a local model."""
    if not (program := shutil.which(name)):
        sys.exit(f"quickset: {name} is not on PATH. `{AGENTS[name].install}` installs it")
    key = flags.one_key(api_key, api_key_file)
    least = AGENTS[name].least_context
    needed = 0 if "model" in command.obj.defaults else least  # the settings file has named one
    with (
        endpoint(model, host, port, key, flags.parse_home(home), config, needed) as server,
        TemporaryDirectory() as scratch,
    ):
        if server.context < least:
            typer.echo(f"A context of {server.context} tokens is little for an agent", err=True)
        setup = AGENTS[name].set_up(Run(server, program, arguments or [], Path(scratch)))
        status = _run([program, *setup.arguments], setup.environment)
    sys.exit(status)


def _run(command: list[str], environment: dict[str, str]) -> int:
    """The status as a shell gives it. The terminal sends Ctrl-C to the agent too, so it decides."""
    try:
        agent = subprocess.Popen(command, env=environment)
    except OSError as error:
        sys.exit(f"quickset: cannot run {command[0]}: {error.strerror}")
    for number in signal.SIGINT, signal.SIGQUIT:
        signal.signal(number, lambda *_: None)
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda number, _: agent.send_signal(number))
    status = agent.wait()
    return status if status >= 0 else 128 - status
