"""`quickset models`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import typer

from quickset_engine.api import (
    LoadError,
    LoadPlan,
    Options,
    catalog,
    kind_of,
    library,
    machine,
    size_text,
)

LEAST_BESIDE = 1.5e9  # bytes beside the weights, for a pass and a short context

LEGEND = """
* is the default on this machine. --model also takes any other repository or folder.
~ marks an estimate from the number of parameters, and ? a size that is not known.
FITS is the context in tokens that fits this machine, or for a model that is not downloaded
whether its weights do. `quickset fit` gives the whole plan."""


def models() -> None:
    """List the short names that --model takes, and what is downloaded."""
    rows = [("NAME", "FITS", "SIZE", "REPOSITORY", "DRAFTER", "SIZE")]
    for name, repository in catalog.MODELS.items():
        star = " *" if repository == catalog.DEFAULT_MODEL else ""
        drafter = catalog.drafter_for(repository)
        partner = (drafter, _size(drafter)) if drafter else ("lookup", "")
        rows.append((name + star, _fits(repository), _size(repository), repository, *partner))
    _print(rows)
    typer.echo(LEGEND)
    if downloaded := list(_downloaded()):
        typer.echo()
        _print([("DOWNLOADED", "KIND", "FITS", "ON DISK"), *downloaded])
    if any(kind == "partial" for _, kind, *_ in downloaded):
        typer.echo("\n`quickset pull` resumes a partial download, and `quickset rm` deletes it.")


def _downloaded() -> Iterator[tuple[str, ...]]:
    for entry in library.entries():
        size, whole = size_text(entry.nbytes), entry.models()
        if entry.is_begun and not whole:
            yield entry.id, "partial", "", size
        for checkpoint in whole:
            kind = "other"
            with suppress(LoadError):
                kind = kind_of(checkpoint)
            yield checkpoint.name, kind, _fits(checkpoint.name) if kind == "language" else "", size
            size = ""  # it is that of all revisions


def _print(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        typer.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def _size(repository: str) -> str:
    if size := catalog.SIZES.get(repository):
        return ("" if size.is_measured else "~") + size_text(size.nbytes)
    return "?"


def _fits(repository: str) -> str:
    if library.has_config(repository):
        with suppress(LoadError):
            checkpoint = catalog.find(repository, config_only=True)
            tokens = LoadPlan.alone(checkpoint, Options()).memory.capacity
            return str(tokens) if tokens else "no"
    if size := catalog.SIZES.get(repository):
        return "yes" if size.nbytes + LEAST_BESIDE < machine.safe_memory() else "no"
    return "?"
