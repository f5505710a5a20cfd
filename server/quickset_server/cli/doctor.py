"""`quickset doctor`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from quickset_engine.api import Options, examine

from . import options as flags

Model = Annotated[str | None, flags.option("model", "A model to check too.", metavar="REPO|FOLDER")]


def doctor(
    model: Model = None,
    quantize: flags.Quantize = None,
    kernels: flags.KernelChoice = "auto",
    memory: flags.Memory = None,
    wire: flags.Wire = False,
    home: flags.Home = None,
) -> None:
    """Check the kernels and a model, in a report to paste into a bug."""
    options = Options(
        quantize=quantize,
        kernels=kernels,
        memory=memory,
        wire=wire,
        home=flags.parse_home(home),
    )
    faults = 0
    for title, lines in examine(model, options):
        typer.echo(title)
        for text, is_fault in lines:
            faults += is_fault
            typer.echo(f"  {'FAILED ' * is_fault}{_fit_to_paste(text)}")
        typer.echo()
    typer.echo(f"{faults} check{'s' * (faults > 1)} failed." if faults else "All checks passed.")
    raise typer.Exit(1 if faults else 0)


def _fit_to_paste(text: str) -> str:
    """One printable line, without the user's home folder."""
    text = re.sub(rf"(?<![\w/.-]){re.escape(str(Path.home()))}/", "~/", text)
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
