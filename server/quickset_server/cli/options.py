"""The flags that commands share. Each also reads QUICKSET_<FLAG>."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from quickset_engine.budget import MAX_ROWS


class Kernels(StrEnum):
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


def parse_rows(text: str) -> int | None:
    if text == "auto":
        return None
    if not (text.isdecimal() and 1 <= int(text) <= MAX_ROWS):
        raise typer.BadParameter(f"{text!r} is not auto, or 1 to {MAX_ROWS}", param_hint="--rows")
    return int(text)
