"""`quickset ps`, `load` and `stop`, which manage the models of a server that runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import httpx
import typer

from quickset_engine.api import size_text

from ..config import Config
from ..serving import StartError
from . import options as flags
from .local import checked, connection, is_running, url_of
from .models import print_table
from .settings import ConfigFile

Name = Annotated[str, typer.Argument(metavar="MODEL", help="A model or adapter that it offers.")]
Port = Annotated[int, flags.option("port", "The server's port.", metavar="N", min=1, max=65535)]


def ps(
    host: flags.ServerHost = Config.host,
    port: Port = Config.port,
    api_key: flags.ServerKey = None,
    api_key_file: flags.ApiKeyFile = None,
    config: ConfigFile = None,
) -> None:
    """Show the models that the server has loaded."""
    rows = [("NAME", "MEMORY", "CONTEXT", "UNLOADS")]
    with _server(host, port, api_key, api_key_file) as http:
        for model in checked(http.get("/api/ps"))["models"]:
            left = datetime.fromisoformat(model["expires_at"]) - datetime.now(UTC)
            due = (
                "when room is needed"
                if left.days > 365
                else f"in {timedelta(seconds=max(0, round(left.total_seconds())))}"
            )
            rows.append(
                (model["name"], size_text(model["size"]), str(model["context_length"]), due)
            )
    print_table(rows)


def load(
    name: Name,
    host: flags.ServerHost = Config.host,
    port: Port = Config.port,
    api_key: flags.ServerKey = None,
    api_key_file: flags.ApiKeyFile = None,
    config: ConfigFile = None,
) -> None:
    """Have the server load a model now."""
    with _server(host, port, api_key, api_key_file) as http:
        checked(http.post("/api/generate", json={"model": name}))
    typer.echo(f"Loaded {name}")


def stop(
    name: Name,
    host: flags.ServerHost = Config.host,
    port: Port = Config.port,
    api_key: flags.ServerKey = None,
    api_key_file: flags.ApiKeyFile = None,
    config: ConfigFile = None,
) -> None:
    """Have the server unload a model, once its requests have ended."""
    with _server(host, port, api_key, api_key_file) as http:
        checked(http.post("/api/generate", json={"model": name, "keep_alive": 0}))
        card = checked(http.get(f"/v1/models/{quote(name, safe='')}"))
    typer.echo(f"{card['id']} is still in use" if card["loaded"] else f"Unloaded {card['id']}")


@contextmanager
def _server(host: str, port: int, key: str | None, file: Path | None) -> Iterator[httpx.Client]:
    if not is_running(url := url_of(host, port)):
        raise StartError(f"no server runs at {url}. `quickset serve` starts one")
    with connection(url, flags.one_key(key, file)) as http:
        yield http
