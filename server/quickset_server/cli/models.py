"""`quickset models`."""

import typer

from quickset_engine.models import catalog
from quickset_engine.scheduling.memory import size_text

LEGEND = """
* is the default on this machine. --model also takes any other repository or folder.
~ marks an estimate from the number of parameters, and ? a size that is not known."""


def models() -> None:
    """List the short names that --model takes, with their drafters and sizes."""
    rows = [("NAME", "SIZE", "REPOSITORY", "DRAFTER", "SIZE")]
    for name, repository in catalog.MODELS.items():
        star = " *" if repository == catalog.DEFAULT_MODEL else ""
        drafter = catalog.drafter_for(repository)
        partner = (drafter, _size(drafter)) if drafter else ("lookup", "")
        rows.append((name + star, _size(repository), repository, *partner))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        typer.echo("  ".join(map(str.ljust, row, widths)).rstrip())
    typer.echo(LEGEND)


def _size(repository: str) -> str:
    if size := catalog.SIZES.get(repository):
        return ("" if size.is_measured else "~") + size_text(size.nbytes)
    return "?"
