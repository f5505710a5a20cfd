"""The flags that commands share. Each also reads QUICKSET_<FLAG>."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from quickset_engine.api import MAX_ROWS, Options, default_home, usage

Flag = TypeVar("Flag", bound=str | None)

MODEL_HELP = "A Hugging Face repository, REPO:QUANT, a folder, a GGUF file, or a model's name."


def option(name: str, text: str, *short: str, **details: Any) -> Any:
    variable = "QUICKSET_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", *short, help=text, envvar=variable, **details)


def parse_size(text: str) -> int:
    try:
        # A bare K, M or G is decimal, as with B after it.
        size = int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        size = 0
    if size < 1 << 20:
        raise typer.BadParameter(f"{text!r} is not a size such as 12GB or 900MiB")
    return size


def parse_seconds(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text):
        raise typer.BadParameter(f"{text!r} is not a number of seconds, such as 300")
    return float(text)


def parse_key(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):
        raise typer.BadParameter("a key is one or more ASCII characters, without spaces")
    return text


def parse_origin(text: str) -> str:
    if not re.fullmatch(r"\*|null|[\w+.-]+://([^/*\s]+|\*)/?", text):
        raise typer.BadParameter(
            f"{text!r} is not an origin such as https://chat.example:8443 or vscode-webview://*"
        )
    return text


def parse_adapter(text: str) -> str:
    if not re.fullmatch(r"[^=\s]+=.+", text):
        raise typer.BadParameter(f"{text!r} is not a name and a source, such as sql=./adapters")
    return text


Model = Annotated[str, option("model", MODEL_HELP, "-m", metavar="REPO|FOLDER")]
ModelArgument = Annotated[
    str | None, typer.Argument(metavar="MODEL", help="The same as --model.", show_default=False)
]
WantedModel = Annotated[
    str | None,
    option(
        "model",
        "One that the server offers, or the one to start a server with.",
        "-m",
        metavar="NAME",
        show_default="the server's default",
    ),
]
ServerHost = Annotated[str, option("host", "The server's address.", metavar="ADDRESS")]
ServerPort = Annotated[
    int,
    option(
        "port",
        "The server's port. If none runs there, one is started.",
        metavar="N",
        min=0,
        max=65535,
    ),
]
ServerKey = Annotated[
    str | None,
    option("api-key", "The server's key, if it has one.", metavar="KEY", parser=parse_key),
]
Offer = Annotated[
    list[str] | None,
    option(
        "offer",
        "A further model, which loads when a request names it, or all for every downloaded one."
        " Repeatable.",
        metavar="REPO|FOLDER|all",
    ),
]
ModelsDir = Annotated[
    list[Path] | None,
    option("models-dir", "Offer every model under this folder. Repeatable.", metavar="FOLDER"),
]
Adapter = Annotated[
    list[str] | None,
    option(
        "adapter",
        "Offer a LoRA adapter, from a folder or a repository, under a name. Repeatable.",
        metavar="NAME=SOURCE",
        parser=parse_adapter,
    ),
]
Truncate = Annotated[
    bool,
    option("truncate", "Cut a text that is too long to embed, and do not refuse it."),
]
IdleUnload = Annotated[
    float | None,
    option(
        "idle-unload",
        "Unload a model that has had no request for so long.",
        metavar="SECONDS",
        parser=parse_seconds,
        show_default="never",
    ),
]
Drafter = Annotated[
    str,
    option(
        "drafter",
        "auto, none, lookup, or a repository or folder. auto takes the best that fits: a"
        " published partner, the model's MTP head, or a small model. Lookup joins any drafter.",
        metavar="NAME",
    ),
]
Rows = Annotated[
    str,
    option(
        "rows",
        f"Rows per tree, up to {MAX_ROWS}. auto lets the measured budget choose.",
        metavar="auto|N",
    ),
]
Chain = Annotated[bool, option("chain", "Draft only the best child of each node.")]
Quantize = Annotated[
    int | None, option("quantize", "Quantise the weights at load: 2 to 6, or 8.", metavar="BITS")
]
KernelChoice = Annotated[
    Literal["auto", "reference"], option("kernels", "reference uses plain MLX ops only.")
]
Context = Annotated[
    int | None,
    option(
        "context",
        "Tokens of prompt plus reply.",
        metavar="N",
        min=2,
        show_default="the model's own",
    ),
]
MaxBatch = Annotated[
    int, option("max-batch", "Requests that run together.", metavar="N", min=1, max=MAX_ROWS)
]
MaxQueue = Annotated[
    int, option("max-queue", "Requests that may wait for their turn.", metavar="N", min=0)
]
Host = Annotated[str, option("host", "The address to listen on.", metavar="ADDRESS")]
Port = Annotated[
    int, option("port", "The port to listen on. 0 takes a free one.", metavar="N", min=0, max=65535)
]
Memory = Annotated[
    int | None,
    option(
        "memory",
        "For weights, caches and working buffers together, such as 12GB or 900MiB.",
        metavar="SIZE",
        parser=parse_size,
        show_default="a safe share of the machine's",
    ),
]
Wire = Annotated[
    bool, option("wire", "On a Mac, keep the system from paging out the GPU's buffers.")
]
KvBits = Annotated[
    int | None, option("kv-bits", "Keep keys and values in 8 bits, for more context.", metavar="8")
]
DiskCache = Annotated[
    str | None,
    option(
        "disk-cache",
        "Room for conversations on disk, so that they need no prefill after a restart.",
        metavar="SIZE|off",
        show_default="a tenth of the free space, up to 50GB",
    ),
]
ApiKey = Annotated[
    str | None,
    option(
        "api-key",
        "The key that clients must send. /health and /metrics need none.",
        metavar="KEY",
        parser=parse_key,
    ),
]
ApiKeyFile = Annotated[
    Path | None,
    option("api-key-file", "A file that holds the key, in place of --api-key.", metavar="FILE"),
]
AllowOrigin = Annotated[
    list[str] | None,
    option(
        "allow-origin",
        "A web origin that may call the server, or SCHEME://*, or * for all. Repeatable.",
        metavar="URL",
        parser=parse_origin,
    ),
]
AllowHost = Annotated[
    list[str] | None,
    option("allow-host", "Another name for the server, or * for all. Repeatable.", metavar="NAME"),
]
AllowUnauthenticated = Annotated[
    bool, option("allow-unauthenticated", "Let other machines in without an API key.")
]
StallTimeout = Annotated[
    float,
    option(
        "stall-timeout",
        "Time in one step after which the engine counts as stuck.",
        metavar="SECONDS",
        min=1,
    ),
]
Home = Annotated[
    Path | None,
    option(
        "home",
        "For built kernels, budgets and the disk cache.",
        metavar="FOLDER",
        show_default="your cache folder",
    ),
]


def one_model(context: typer.Context, argument: str | None, flag: Flag) -> str | Flag:
    """The argument outweighs QUICKSET_MODEL, but may not contradict the flag."""
    source = context.get_parameter_source("model")
    if argument not in (None, flag) and source and source.name == "COMMANDLINE":
        raise typer.BadParameter(f"both {argument} and {flag} are given; --offer adds a model")
    return flag if argument is None else argument


def one_key(key: str | None, file: Path | None) -> str | None:
    """Return the key that is given or that the file holds. If there are both, they must agree."""
    if file is None:
        return key
    try:
        stored = parse_key(file.expanduser().read_text("utf-8-sig", "replace").strip())
    except (OSError, typer.BadParameter) as error:
        raise typer.BadParameter(str(error), param_hint="--api-key-file") from error
    if key not in (None, stored):
        raise typer.BadParameter("it holds another key than --api-key", param_hint="--api-key-file")
    return stored


def parse_rows(text: str) -> int | None:
    if text == "auto":
        return None
    if not (text.isdecimal() and 1 <= int(text) <= MAX_ROWS):
        raise typer.BadParameter(f"{text!r} is not auto, or 1 to {MAX_ROWS}", param_hint="--rows")
    return int(text)


def parse_home(home: Path | None) -> Path:
    return home.expanduser() if home else default_home()


def parse_disk_cache(text: str | None, home: Path) -> int:
    if text is None:
        return usage.default_limit(home)
    try:
        return 0 if text.strip().lower() in ("off", "0") else parse_size(text)
    except typer.BadParameter as error:
        raise typer.BadParameter(f"{error.message}, or off", param_hint="--disk-cache") from error


def adapters_of(given: list[str] | None) -> dict[str, str]:
    pairs = [text.partition("=")[::2] for text in given or ()]
    if len(dict(pairs)) < len(pairs):
        raise typer.BadParameter("two adapters have the same name", param_hint="--adapter")
    return dict(pairs)


# For the settings file: the flags that may hold a path, and those that `serve` itself checks.
PLACES = "model", "offer", "models_dir", "drafter", "home", "api_key_file"
LATE_CHECKS: dict[str, Callable[[str], object]] = {
    "rows": parse_rows,
    "disk_cache": lambda text: parse_disk_cache(text, Path()),
    "quantize": lambda text: Options(quantize=int(text)),
    "kv_bits": lambda text: Options(kv_bits=int(text)),
}
