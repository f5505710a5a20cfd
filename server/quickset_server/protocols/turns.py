"""Joins the pieces in which protocols send a conversation: texts, thoughts, calls and results."""

from collections.abc import Collection, Iterable
from itertools import groupby
from typing import Any

from ..chat.conversation import Json, message

UNSEEN = "[The tool returned something other than text, which this model cannot see.]"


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
    """Join the parts of these types. Any other is refused, unless a text can stand in for it.

    A tool's result needs that: an agent sends it again with every request, so a refusal would end
    its session.
    """
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = str(part.get("type")) if isinstance(part, dict) else ""
        if kind not in kinds and otherwise is None:
            raise ValueError("only parts of type text are supported, not images, audio or files")
        text = part.get("refusal" if kind == "refusal" else "text") if kind in kinds else otherwise
        if not isinstance(text, str):
            raise ValueError("a text part needs a string in `text`")
        texts.append(text)
    return separator.join(texts)
