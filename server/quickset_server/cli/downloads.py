"""`quickset pull` and `quickset rm`, which work on the Hugging Face cache."""

from typing import Annotated

import typer

from quickset_engine.api import (
    LoadError,
    LoadPlan,
    Options,
    catalog,
    kind_of,
    library,
    size_text,
    usage,
)

from . import options as flags

Name = Annotated[str, typer.Argument(metavar="MODEL", help="A repository, or its short name.")]
Names = Annotated[
    list[str], typer.Argument(metavar="MODEL", help="A name that `quickset models` lists.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]


def pull(name: Name, drafter: flags.Drafter = "auto", memory: flags.Memory = None) -> None:
    """Download or update a model, and the drafter that would serve with it."""
    with library.updating():
        is_drafter = library.is_drafter(described := catalog.find(name, config_only=True))
        if not is_drafter:
            kind_of(described)  # a refusal comes before the download
        found = catalog.find(name)
        typer.echo(f"{found.name} is in {found.path}")
        if is_drafter or not library.has_tokenizer(found):
            typer.echo("It cannot be served alone")
            return
        if kind_of(found) != "language":
            return
        plan = LoadPlan.alone(found, Options(drafter=drafter, memory=memory))
        if not plan.memory.capacity:
            advice = "It does not fit this machine's memory as it is; see `quickset fit`"
            typer.echo(advice, err=True)
        _, draft = plan.with_drafter().settle(lambda drafter: drafter.checkpoint)
    if draft and draft.name != found.name:
        typer.echo(f"Its drafter {draft.name} is in {draft.path}")


def rm(names: Names, yes: Yes = False, home: flags.Home = None) -> None:
    """Delete downloaded models, and their conversations in the disk cache."""
    home = flags.parse_home(home)
    doomed = dict.fromkeys(library.entry_of(catalog.repository(name)) for name in names)
    typer.echo("This deletes from the Hugging Face cache, which other programs share:")
    for entry in doomed:
        typer.echo(f"  {entry.id}, {size_text(entry.nbytes)}, in {entry.path}")
    typer.echo(f"Their conversations in the disk cache, under {home}, go too.")
    if not yes:
        typer.confirm("Delete?", abort=True)
    for entry in doomed:
        try:
            usage.clear(home, entry.id)  # first, because a model that is gone cannot be named again
        except OSError as error:
            raise LoadError(f"cannot clear the disk cache: {error}") from error
        entry.delete()
        typer.echo(f"Deleted {entry.id}")
