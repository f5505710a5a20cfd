"""The `quickset` command."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from quickset_engine.api import LoadError, RequestError

from .. import serving
from ..bench.prompts import BenchError
from ..logs import set_up_logging
from .bench import bench
from .cache import cache
from .chat import chat
from .doctor import doctor
from .downloads import pull, rm
from .fit import fit
from .launch import launch
from .models import models
from .running import load, ps, stop
from .serve import serve
from .service import commands as service_commands

app = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(serve)
app.command()(chat)
app.command()(launch)
app.command()(bench)
app.command()(doctor)
app.command()(models)
app.command()(pull)
app.command()(rm)
app.command()(ps)
app.command()(load)
app.command()(stop)
app.command()(fit)
app.command()(cache)
app.add_typer(service_commands, name="service")
app.command("run", hidden=True)(chat)  # Ollama's words
app.command("list", hidden=True)(models)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"quickset {version('quickset')}")
        raise typer.Exit


@app.callback()
def quickset(
    _version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version)
    ] = False,
) -> None:
    """A local OpenAI-compatible server that guesses ahead and never changes the answer."""


def main() -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the kernels have the cores
    set_up_logging()
    try:
        app()
    except (LoadError, RequestError, BenchError, serving.StartError) as error:
        sys.exit(f"quickset: {error}")
