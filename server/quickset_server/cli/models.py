"""`quickset models`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import typer

from quickset_engine.api import (
    Checkpoint,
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
    print_table(rows)
    typer.echo(LEGEND)
    if downloaded := list(_downloaded()):
        typer.echo()
        print_table([("DOWNLOADED", "KIND", "FITS", "ON DISK"), *downloaded])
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
            yield checkpoint.name, kind, _capacity(checkpoint) if kind == "language" else "", size
            size = ""  # it is that of all revisions
    for root in library.stores():
        for name, path in library.models_under(root).items():
            try:
                stored = catalog.find(str(path))
                yield name, kind_of(stored), _capacity(stored), size_text(stored.weight_bytes)
            except LoadError:
                yield name, "other", "", ""


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        typer.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def _size(repository: str) -> str:
    if size := catalog.SIZES.get(repository):
        return ("" if size.is_measured else "~") + size_text(size.nbytes)
    return "?"


def _capacity(checkpoint: Checkpoint) -> str:
    with suppress(LoadError):
        return str(LoadPlan.alone(checkpoint, Options()).memory.capacity or "no")
    return "?"


def _fits(repository: str) -> str:
    if library.has_config(repository):
        with suppress(LoadError):
            return _capacity(catalog.find(repository, config_only=True))
    if size := catalog.SIZES.get(repository):
        return "yes" if size.nbytes + LEAST_BESIDE < machine.safe_memory() else "no"
    return "?"
