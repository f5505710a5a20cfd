"""The `quickset` command."""

import logging
import os
import sys
from enum import Enum
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from quickset_engine import LoadError, Options
from quickset_engine.budget import MAX_ROWS
from quickset_engine.catalog import DEFAULT_MODEL
from quickset_engine.options import default_home

from . import serving
from .config import Config

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


class Kernels(str, Enum):
    auto = "auto"
    reference = "reference"


def option(name: str, text: str, **details: Any) -> Any:
    variable = "QUICKSET_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", help=text, envvar=variable, **details)


Model = Annotated[str, option("model", "The model to serve.", metavar="REPO|FOLDER")]
Drafter = Annotated[
    str,
    option(
        "drafter",
        "auto, none, lookup, or a repository or folder. auto takes a known partner of the model,"
        " and otherwise lookup. Lookup joins any other drafter.",
        metavar="NAME",
    ),
]
Rows = Annotated[
    str, option("rows", "Rows per tree. auto lets the measured budget choose.", metavar="auto|N")
]
Chain = Annotated[bool, option("chain", "Draft only the best child of each node.")]
KernelChoice = Annotated[Kernels, option("kernels", "reference uses plain MLX ops only.")]
Context = Annotated[
    int | None,
    option("context", "Tokens of prompt plus reply.", min=2, show_default="the model's own"),
]
MaxBatch = Annotated[int, option("max-batch", "Requests that run together.", min=1, max=MAX_ROWS)]
MaxQueue = Annotated[int, option("max-queue", "Requests that may wait for their turn.", min=0)]
Host = Annotated[str, option("host", "The address to listen on.")]
Port = Annotated[int, option("port", "The port to listen on.", min=0, max=65535)]
Home = Annotated[
    Path | None,
    option("home", "Where built kernels and budgets are kept.", show_default="your cache folder"),
]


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


@app.command()
def serve(
    model: Model = DEFAULT_MODEL,
    drafter: Drafter = "auto",
    rows: Rows = "auto",
    chain: Chain = False,
    kernels: KernelChoice = Kernels.auto,
    context: Context = None,
    max_batch: MaxBatch = Options.max_batch,
    max_queue: MaxQueue = Config.max_queue,
    host: Host = Config.host,
    port: Port = Config.port,
    home: Home = None,
) -> None:
    """Serve a model over HTTP."""
    engine = Options(
        drafter=drafter,
        rows=_parse_rows(rows),
        chain=chain,
        kernels=kernels.value,
        context=context,
        max_batch=max_batch,
        home=home.expanduser() if home else default_home(),
    )
    serving.serve(Config(model=model, engine=engine, host=host, port=port, max_queue=max_queue))


def _parse_rows(text: str) -> int | None:
    if text == "auto":
        return None
    if not (text.isdecimal() and 1 <= int(text) <= MAX_ROWS):
        raise typer.BadParameter(f"{text!r} is not auto, or 1 to {MAX_ROWS}", param_hint="--rows")
    return int(text)


def main() -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the kernels have the cores
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    for package in "quickset_server", "quickset_engine":
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        app()
    except (LoadError, serving.StartError) as error:
        sys.exit(f"quickset: {error}")
