"""`quickset pull` and `quickset rm`, which work on the Hugging Face cache."""

from typing import Annotated

import typer
from huggingface_hub import CachedRepoInfo

from quickset_engine import LoadError, Options
from quickset_engine.backends import planned_traits
from quickset_engine.models import catalog, library
from quickset_engine.models.locating import locate
from quickset_engine.scheduling.fit import Fit, open_checkpoint
from quickset_engine.scheduling.memory import size_text

from ..runtime.offers import kind_of
from . import options as flags

Name = Annotated[str, typer.Argument(metavar="MODEL", help="A repository, or its short name.")]
Names = Annotated[
    list[str], typer.Argument(metavar="MODEL", help="A name that `quickset models` lists.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]


def pull(name: Name, drafter: flags.Drafter = "auto", memory: flags.Memory = None) -> None:
    """Download a model, and the drafter that would serve with it."""
    name, folder = locate(name)
    if not (kind := kind_of(folder)):
        typer.echo(f"{name} is in {folder}. It cannot be served by itself")
        return
    typer.echo(f"{name} is in {folder}")
    if kind == "language":
        _pull_drafter(name, Options(drafter=drafter, memory=memory))


def _pull_drafter(name: str, options: Options) -> None:
    fit = Fit(open_checkpoint(name, options), options, planned_traits())
    if not fit.alone.capacity:
        typer.echo("It does not fit this machine's memory as it is; see `quickset fit`", err=True)
    for choice in fit.choices():
        if choice.drafter in ("none", "lookup", name):
            return
        try:
            typer.echo("Its drafter {} is in {}".format(*locate(choice.drafter)))
            return
        except LoadError as error:
            if options.drafter != "auto":
                raise
            typer.echo(f"Its drafter is missing: {error}", err=True)


def rm(names: Names, yes: Yes = False) -> None:
    """Delete downloaded models."""
    doomed = {repo.repo_id: repo for repo in map(_cached, names)}.values()
    typer.echo("This deletes from the Hugging Face cache, which other programs share:")
    for repo in doomed:
        typer.echo(f"  {repo.repo_id}, {size_text(repo.size_on_disk)}, in {repo.repo_path}")
    if not yes:
        typer.confirm("Delete?", abort=True)
    for repo in doomed:
        library.delete(repo)
        typer.echo(f"Deleted {repo.repo_id}")


def _cached(name: str) -> CachedRepoInfo:
    wanted, repos = catalog.repository(name).lower(), library.cached_repositories()
    found = [repo for repo in repos if repo.repo_id.lower() == wanted]
    found = found or [repo for repo in repos if repo.repo_id.lower().endswith(f"/{wanted}")]
    if len(found) > 1:
        raise LoadError(f"{name} could be {' or '.join(repo.repo_id for repo in found)}")
    if not found:
        raise LoadError(f"{name} is not in the Hugging Face cache; `quickset models` lists what is")
    return found[0]
