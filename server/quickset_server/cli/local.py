"""The server that `chat` and `launch` talk to: one that runs, or one started for the occasion."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import quote

import httpx

from quickset_engine.api import catalog

from ..chat.conversation import Json
from ..serving import StartError
from . import choosing

SERVING = re.compile(r"Serving .* at http://\S+:(\d+)/v1")
ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
PROBE_S, STOP_S = 5, 60


@dataclass(frozen=True)
class Endpoint:
    url: str  # without /v1
    key: str
    model: str
    context: int
    sees: bool
    http: httpx.Client


@contextmanager
def endpoint(
    model: str | None,
    host: str,
    port: int,
    key: str | None,
    home: Path,
    config: Path | None = None,
    least_context: int = 0,
) -> Iterator[Endpoint]:
    """Yield a server with its model loaded. One that this starts ends with the block.

    If no model is named, one is chosen that has `least_context`.
    """
    for number in signal.SIGTERM, signal.SIGHUP:  # so that the block does end
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    key, wanted = key or "", model
    with ExitStack() as stack:
        if not (port and is_running(url_of(host, port))):
            model = model or (choosing.to_start(least_context) if least_context else None)
            flags = [f"--model={model}"] * bool(model) + [f"--config={config}"] * bool(config)
            port, wanted = stack.enter_context(_started(flags, host, port, key, home)), None
        http = stack.enter_context(connection(url := url_of(host, port), key))
        card = _card(http, wanted, 0 if model else least_context)
        context, sees = card["max_input_tokens"], "image" in card["input_modalities"]
        yield Endpoint(url, key or "unused", card["id"], context, sees, http)


@contextmanager
def connection(url: str, key: str | None) -> Iterator[httpx.Client]:
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        with httpx.Client(base_url=url, headers=headers, timeout=None, trust_env=False) as http:
            yield http
    except httpx.TransportError as error:
        raise StartError(f"the server at {url} has gone: {error}") from error


def checked(reply: httpx.Response) -> Json:
    if reply.is_error:
        raise StartError(f"the server at {reply.url.join('/')} says: {problem(reply)}")
    return dict(reply.json())


def problem(reply: httpx.Response) -> str:
    reply.read()
    is_ours = reply.headers.get("content-type") == "application/json"
    error = reply.json()["error"] if is_ours else reply.reason_phrase
    return error if isinstance(error, str) else str(error["message"])


def url_of(host: str, port: int) -> str:
    host = ANY_ADDRESS.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_running(url: str) -> bool:
    try:  # without the key, since it may be another program
        if "kernel_fallbacks" in httpx.get(f"{url}/health", timeout=PROBE_S, trust_env=False).text:
            return True
    except httpx.ConnectError:
        return False
    except httpx.TransportError:
        pass
    raise StartError(f"what listens at {url} is not Quickset; choose another --port")


def _card(http: httpx.Client, name: str | None, least_context: int) -> Json:
    cards: list[Json] = checked(http.get("/v1/models"))["data"]
    card = next(filter(_writes, cards), cards[0])
    if least_context and _writes(card):
        card = choosing.among(filter(_writes, cards), least_context)
    if name:
        default, name = card["id"], catalog.repository(name).rstrip("/")
        reply = http.get(f"/v1/models/{quote(name, safe='')}")
        is_unknown = reply.status_code == 404
        card = card if is_unknown else checked(reply)
        # The default also answers to names that are not its own, such as a hosted model's.
        is_renamed = Path(default).name.lower() != Path(name).name.lower()
        if is_unknown or (card["id"] == default and is_renamed):
            raise StartError(
                f"the server at {http.base_url} does not offer {name}. `quickset pull` adds a"
                " download to it, --offer anything else, and --port starts another"
            )
    if not _writes(card):
        raise StartError(f"{card['id']} is an encoder, and writes no text")
    if card.get("loaded", True):
        return card
    print(f"Loading {card['id']}", file=sys.stderr)
    checked(http.post("/api/generate", json={"model": card["id"]}))
    return checked(http.get(f"/v1/models/{quote(card['id'], safe='')}"))


def _writes(card: Json) -> bool:
    return bool(card.get("kind", "language") == "language")


@contextmanager
def _started(flags: list[str], host: str, port: int, key: str, home: Path) -> Iterator[int]:
    """Yields its port. It has a session of its own, so that Ctrl-C in an agent leaves it alone."""
    flags = [f"--host={host}", f"--port={port}", f"--home={home}", *flags]
    path = home / f"server-{port}.log"
    try:
        home.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # an earlier file would keep its mode, and its readers
        log = open(path, "x", opener=partial(os.open, mode=0o600))  # noqa: SIM115
    except OSError as error:
        raise StartError(f"cannot write {path}: {error.strerror}; see --home") from error
    print(f"Starting a server. Its log is {path}", file=sys.stderr)
    with log:
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", "quickset_server", "serve", *flags],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | ({"QUICKSET_API_KEY": key} if key else {}),
            start_new_session=True,
        )
    try:
        yield _wait_for(server, path)
    finally:
        server.terminate()
        try:
            server.wait(STOP_S)
        finally:
            server.kill()


def _wait_for(server: "subprocess.Popen[bytes]", path: Path) -> int:
    """Meanwhile its log is shown, with the progress of a download."""
    seen = ""
    with path.open(errors="replace") as log:
        while not (serving := SERVING.search(seen)):
            time.sleep(0.1)
            has_ended = server.poll() is not None
            sys.stderr.write(news := log.read())
            seen += news
            if has_ended:
                raise StartError("the server did not start")
    return int(serving[1])
