"""`quickset cache`."""

import sys
from datetime import datetime
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from quickset_engine.api import size_text, usage

from . import options as flags
from .settings import ConfigFile

Action = Annotated[
    Literal["show", "clear"], typer.Argument(metavar="ACTION", help="clear deletes all of it.")
]
Clear = Annotated[bool, typer.Option("--clear", help="The same as the action clear.")]


def cache(
    action: Action = "show",
    clear: Clear = False,
    home: flags.Home = None,
    config: ConfigFile = None,
) -> None:
    """Show or clear the disk cache, which holds conversations and packed weights."""
    home = flags.parse_home(home)
    models, root = usage.usage(home), usage.root_under(home)
    total = size_text(sum(one.nbytes for one in models))
    if clear or action == "clear":
        try:
            usage.clear(home)
        except OSError as error:
            sys.exit(f"quickset: cannot clear the disk cache: {error}")
        typer.echo(f"Deleted {total} from {root}")
        return
    table = Table("MODEL", "FILES", "SIZE", "PACKED WEIGHTS", "LAST USED", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for model, files, nbytes, last_used, weights in models:
        when = f"{datetime.fromtimestamp(last_used):%Y-%m-%d %H:%M}"
        table.add_row(Text(model), str(files), size_text(nbytes), size_text(weights), when)
    if models:
        Console().print(table)
    typer.echo(f"{total} in {root}")
