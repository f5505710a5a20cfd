"""`quickset pull` and `quickset rm`, which work on the Hugging Face cache."""

from typing import Annotated

import typer

from quickset_engine.api import Options, downloads, size_text

from . import options as flags
from .settings import ConfigFile

Name = Annotated[
    str, typer.Argument(metavar="MODEL", help="A repository, REPO:QUANT, or a short name.")
]
Names = Annotated[
    list[str], typer.Argument(metavar="MODEL", help="A name that `quickset models` lists.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]


def pull(name: Name, drafter: flags.Drafter = "auto", memory: flags.Memory = None) -> None:
    """Download or update a model, and the drafter that would serve with it."""
    for news in downloads.pull(name, Options(drafter=drafter, memory=memory)):
        typer.echo(news)


def rm(names: Names, yes: Yes = False, home: flags.Home = None, config: ConfigFile = None) -> None:
    """Delete downloaded models, and their conversations in the disk cache."""
    home, doomed = flags.parse_home(home), dict.fromkeys(map(downloads.Download.named, names))
    typer.echo("This deletes from the Hugging Face cache, which other programs share:")
    for one in doomed:
        size = "" if one.tag else f" {size_text(one.entry.nbytes)},"
        typer.echo(f"  {one},{size} in {one.entry.path}")
    typer.echo(f"Their conversations in the disk cache, under {home}, go too.")
    if not yes:
        typer.confirm("Delete?", abort=True)
    for one in doomed:
        one.delete(home)
        typer.echo(f"Deleted {one}")
