"""Joins the pieces in which protocols send a conversation: texts, thoughts, calls and results."""

import json
import re
from collections.abc import Collection, Iterable
from itertools import groupby
from typing import Any

from ..chat.attachments import attached
from ..chat.conversation import Json, message
from .documents import document

# Claude Code opens its system prompt with this, and proxies pass it on in any protocol. It differs
# between requests and is not meant for the model. With it no prompt would share a prefix.
BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:.*\n*", re.IGNORECASE)
# The words in a part's type that make it an attachment, and its kind then.
MEDIA = {"image": "image", "screenshot": "image", "audio": "sound", "video": "video"}
MEDIA |= {"file": "file", "document": "file", "upload": "file"}
# Where clients put an attachment's bytes: in the part, or in an object inside it.
HOLDERS = "file", "source", "image_url", "document_url"
SOURCES = "file_data", "data", "base64", "url", "image_url", "image", "document_url"
CARRIERS = {*HOLDERS, *SOURCES, "file_id", "file_url", "input_audio", "audio_url", "video_url"}
DETAILS = {"low": "low", "auto": "auto", "high": "high", "original": "high"}
OPAQUE = re.compile("encrypted_.*|blob")  # keys whose values tell a model nothing
NOT_AN_IMAGE = re.compile(r"\s*data:(application/pdf|text/)", re.IGNORECASE)


def turns(pieces: Iterable[Json]) -> list[Json]:
    """Templates want one message for each turn of a speaker, and one for each result."""
    messages: list[Json] = []
    speakers = groupby(unbilled(pieces), lambda piece: (piece["role"], piece.get("name")))
    for (role, name), group in speakers:
        run = list(group)
        messages += run if role == "tool" else [_joined(role, name, run)]
    return messages


def unbilled(pieces: Iterable[Json]) -> Iterable[Json]:
    """Remove Claude Code's billing line, and a system message that held nothing else."""
    for piece in pieces:
        if not (piece["role"] == "system" and (line := BILLING_LINE.match(piece["content"]))):
            yield piece
        elif rest := piece["content"][line.end() :]:
            yield piece | {"content": rest}


def _joined(role: str, name: str | None, run: list[Json]) -> Json:
    def text(key: str) -> str:
        return "\n\n".join(piece[key] for piece in run if piece.get(key))

    calls = [call for piece in run for call in piece.get("tool_calls", ())]
    thought = text("reasoning_content")
    return message(role, text("content"), name=name, reasoning_content=thought, tool_calls=calls)


def text_of(
    content: Any, kinds: Collection[str], is_result: bool = False, separator: str = "\n"
) -> Any:
    """Join attachments and parts of these types. A tool's result may hold any other JSON too."""
    if isinstance(content, dict):
        content = [content]
    if not isinstance(content, list):
        return content
    return separator.join(_part_text(part, kinds, is_result) for part in content)


def _part_text(part: Any, kinds: Collection[str], is_result: bool) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if isinstance(part, str):
        return part
    if kind in [*kinds]:
        if not isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
            raise ValueError("a text part needs a string in `text`")
        return text
    if kind == "tool_reference":  # from a client's search of its own tools
        return f"You can now call {part.get('tool_name') or part.get('name')}."
    # A tool's own JSON may well say {"type": "file"}, and hold none.
    is_plain = is_result and kind and part.keys().isdisjoint(CARRIERS)
    if isinstance(kind, str) and not is_plain and (text := media_text(part)) is not None:
        return text
    if is_result:
        return record(part)
    raise ValueError(f"a part needs a known type, such as {next(iter(kinds))}")


def media_text(part: Json) -> str | None:
    """Write an image, a file, a document or a sound as text. Return None for any other part."""
    heads = {name: part.get(name) for name in ("title", "source", "context")}
    match part:
        case {"type": "document", "source": {"type": "text", "data": str(body)}}:
            return document(body, **heads)
        case {"type": "document", "source": {"type": "content", "content": str() | [*_] as body}}:
            return document(text_of(body, ["text"]), **heads)
        case {"type": "search_result", "content": str() | [*_] as body}:
            return document(text_of(body, ["text"]), **heads)
    if not (kind := next(filter(None, map(MEDIA.get, part["type"][:50].split("_"))), None)):
        return None
    holders = [part, *(part[key] for key in HOLDERS if isinstance(part.get(key), dict))]

    def first(*keys: str) -> str:
        values = (holder.get(key) for holder in holders for key in keys)
        return next((value for value in values if value and isinstance(value, str)), "")

    url = first(*SOURCES)  # empty if it refers to a stored file
    kind = "file" if kind == "image" and NOT_AN_IMAGE.match(url) else kind
    if not (detail := DETAILS.get(first("detail") or "auto")):
        raise ValueError("an image's detail must be low, high, original or auto")
    text = attached(url, kind, first("filename", "title"), detail)
    return f"{context}\n{text}" if (context := first("context")) else text


def record(piece: Any) -> str:
    """Write as text what has no other form, such as the use of a tool on a provider's server."""

    def legible(value: Any) -> Any:
        if isinstance(value, dict):
            return {k: legible(v) for k, v in value.items() if not OPAQUE.fullmatch(k)}
        return [*map(legible, value)] if isinstance(value, list) else value

    return json.dumps(legible(piece), ensure_ascii=False)
