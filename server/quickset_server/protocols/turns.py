"""Joins the pieces in which protocols send a conversation: texts, thoughts, calls and results."""

import json
import re
from collections.abc import Collection, Iterable
from itertools import groupby
from typing import Any

from ..chat.conversation import Json, message
from ..chat.images import UNSEEN_ATTACHMENT, attached

IMAGES = "image_url", "input_image", "image"
MEDIA = re.compile("image|audio|video|file|document")  # in the type of a part


def turns(pieces: Iterable[Json]) -> list[Json]:
    """Templates want one message for each turn of a speaker, and one for each result."""
    messages: list[Json] = []
    for role, group in groupby(pieces, lambda piece: piece["role"]):
        run = list(group)
        messages += run if role == "tool" else [_joined(role, run)]
    return messages


def _joined(role: str, run: list[Json]) -> Json:
    def text(key: str) -> str:
        return "\n\n".join(piece[key] for piece in run if piece.get(key))

    calls = [call for piece in run for call in piece.get("tool_calls", ())]
    thought = text("reasoning_content")
    return message(role, text("content"), reasoning_content=thought, tool_calls=calls)


def text_of(
    content: Any, kinds: Collection[str], otherwise: str | None = None, separator: str = "\n"
) -> Any:
    """Join images and parts of these types. A note stands in for media, or `otherwise` for all.

    A client sends its history again with every request, so a refusal would end its session.
    """
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = str(part.get("type")) if isinstance(part, dict) else ""
        text = otherwise or UNSEEN_ATTACHMENT
        if kind in kinds:
            text = part.get("refusal" if kind == "refusal" else "text")
        elif kind in IMAGES:
            text = image_text(part)
        elif kind == "tool_reference":  # from a client's search of its own tools
            text = f"You can now call {part.get('tool_name') or part.get('name')}."
        elif not (otherwise or MEDIA.search(kind)):
            raise ValueError(f"a part needs a known type, such as {next(iter(kinds))}")
        if not isinstance(text, str):
            raise ValueError("a text part needs a string in `text`")
        texts.append(text)
    return separator.join(texts)


def image_text(part: Json) -> str:
    match part:
        case {"image_url": {"url": str(url)} | str(url)} | {"source": {"data": str(url)}}:
            return attached(url)
    return attached("")  # it refers to a file, or to an address


def record(piece: Json) -> str:
    """What a tool on another provider's server did earlier in a conversation, as text."""

    def legible(value: Any) -> Any:
        if isinstance(value, dict):
            return {k: legible(v) for k, v in value.items() if not k.startswith("encrypted_")}
        return [*map(legible, value)] if isinstance(value, list) else value

    return json.dumps(legible(piece), ensure_ascii=False)
