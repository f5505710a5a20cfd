"""`quickset chat`."""

import importlib
import json
import re
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from io import TextIOWrapper
from typing import Annotated, cast

import typer

from ..chat.conversation import Json
from ..config import Config
from . import options as flags
from .local import Endpoint, endpoint, problem
from .settings import ConfigFile

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # with which a reply could drive a terminal
FENCE = '"""'
HELP = f"/clear starts again, {FENCE} encloses several lines, Ctrl-C stops a reply, Ctrl-D leaves."

System = Annotated[str | None, typer.Option("--system", help="A system message.", metavar="TEXT")]
Words = Annotated[
    list[str] | None, typer.Argument(metavar="PROMPT", help="Answer it once.", show_default=False)
]


class ReplyError(Exception):
    """The server has refused a message, or failed on it."""


def chat(
    command: typer.Context,
    name: flags.ModelArgument = None,
    words: Words = None,
    model: flags.WantedModel = None,
    system: System = None,
    host: flags.ServerHost = Config.host,
    port: flags.ServerPort = Config.port,
    api_key: flags.ServerKey = None,
    api_key_file: flags.ApiKeyFile = None,
    home: flags.Home = None,
    config: ConfigFile = None,
) -> None:
    """Talk to a model in the terminal. Piped input is answered once."""
    _take_any_character()
    opening = [{"role": "system", "content": _mended(system)}] if system else []
    piped = None if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig", "replace")
    if words:
        piped = "\n\n".join(filter(None, [piped, _mended(" ".join(words))]))
    if piped is not None and not piped.strip():
        sys.exit("quickset: the input is empty")
    model, key = flags.one_model(command, name, model), flags.one_key(api_key, api_key_file)
    with endpoint(model, host, port, key, flags.parse_home(home), config) as server:
        if piped is None:
            return _converse(server, opening)
        try:
            _answer(server, [*opening, {"role": "user", "content": piped.strip("\r\n")}], {})
        except ReplyError as error:
            sys.exit(f"quickset: {error}")


def _take_any_character() -> None:
    """A pipe gets UTF-8, as does a terminal of the C locale. Any other shows what it can."""
    stream = cast(TextIOWrapper, sys.stdout)
    has_own_encoding = stream.isatty() and stream.encoding != "ascii"
    stream.reconfigure(encoding=stream.encoding if has_own_encoding else "utf-8", errors="replace")


def _mended(typed: str) -> str:
    """Read as UTF-8 the bytes that the locale could not decode, which Python keeps as escapes."""
    return typed.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


def _converse(server: Endpoint, opening: list[Json]) -> None:
    with suppress(ImportError):
        importlib.import_module("readline")  # it gives `input` editing and a history
    typer.secho(f"{server.model}. {HELP}", dim=True, err=True)
    messages = list(opening)
    for text in _typed():
        if text == "/clear":
            messages = list(opening)
            continue
        question, reply = {"role": "user", "content": text}, {"role": "assistant", "content": ""}
        try:
            with suppress(KeyboardInterrupt):
                _answer(server, [*messages, question], reply)
        except ReplyError as error:
            typer.secho(str(error), fg="red", err=True)
        if reply["content"]:
            messages += [question, reply]


def _typed() -> Iterator[str]:
    while True:
        try:
            text = input("> ").strip()
            while text.startswith(FENCE) and not text[len(FENCE) :].endswith(FENCE):
                text += "\n" + input("  ").rstrip()
        except KeyboardInterrupt:
            typer.echo()
            continue
        except EOFError:
            typer.echo()
            return
        if text in ("/exit", "/quit", "/bye"):
            return
        if text := text[len(FENCE) : -len(FENCE)].strip("\n") if text.startswith(FENCE) else text:
            yield _mended(text)


def _answer(server: Endpoint, messages: list[Json], reply: Json) -> None:
    """Print it as it comes, and add it to `reply`. A thought goes to standard error."""
    try:
        with closing(_choices(server, messages)) as choices:
            for choice in choices:
                _show(choice["delta"], reply)
                if choice["finish_reason"] == "length":
                    typer.secho("\nThe context is full.", dim=True, err=True, nl=False)
    finally:
        if any(reply.get(key) for key in ("content", "reasoning_content")):
            typer.echo()


def _show(delta: Json, reply: Json) -> None:
    if thought := delta.get("reasoning_content"):
        reply["reasoning_content"] = reply.get("reasoning_content", "") + thought
        typer.secho(CONTROLS.sub("", thought), dim=True, err=True, nl=False)
    if text := delta.get("content"):
        if "reasoning_content" in reply and not reply.get("content"):
            typer.echo("\n", err=True)
        reply["content"] = reply.get("content", "") + text
        print(CONTROLS.sub("", text) if sys.stdout.isatty() else text, end="", flush=True)


def _choices(server: Endpoint, messages: list[Json]) -> Generator[Json, None, None]:
    body = json.dumps({"model": server.model, "messages": messages, "stream": True})
    with server.http.stream("POST", "/v1/chat/completions", content=body) as stream:
        if stream.is_error:
            raise ReplyError(problem(stream))
        for line in stream.iter_lines():
            if line.startswith("data: {"):
                if error := (chunk := json.loads(line.removeprefix("data: "))).get("error"):
                    raise ReplyError(error["message"])
                yield from chunk["choices"]
