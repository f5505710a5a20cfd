"""`quickset pull` and `quickset rm`, which work on the Hugging Face cache."""

from typing import Annotated

import typer
from huggingface_hub import CachedRepoInfo

from quickset_engine.api import LoadError, LoadPlan, Options, catalog, kind_of, library, size_text

from . import options as flags

Name = Annotated[str, typer.Argument(metavar="MODEL", help="A repository, or its short name.")]
Names = Annotated[
    list[str], typer.Argument(metavar="MODEL", help="A name that `quickset models` lists.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]


def pull(name: Name, drafter: flags.Drafter = "auto", memory: flags.Memory = None) -> None:
    """Download a model, and the drafter that would serve with it."""
    found = catalog.find(name)
    kind = kind_of(found.folder)
    typer.echo(f"{found.name} is in {found.folder}{'' if kind else '. It cannot be served alone'}")
    if kind != "language":
        return
    plan = LoadPlan.alone(found, Options(drafter=drafter, memory=memory))
    if not plan.memory.capacity:
        typer.echo("It does not fit this machine's memory as it is; see `quickset fit`", err=True)
    _, draft = plan.with_drafter().settle(lambda drafter: drafter.checkpoint)
    if draft and draft.name != found.name:
        typer.echo(f"Its drafter {draft.name} is in {draft.folder}")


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
