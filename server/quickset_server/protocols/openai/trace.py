"""The `trace` field of a streamed choice. docs/chat.md describes it."""

from quickset_engine.api import Vocabulary

from ...chat.conversation import Json
from ...chat.events import Round
from .envelope import token_text


def trace_field(event: Round, vocabulary: Vocabulary) -> Json:
    def named(token: int) -> Json:
        return {"id": token, "token": token_text(vocabulary.bytes_of(token))}

    pieces = zip(event.tokens, event.pieces, strict=True)
    return {
        "tokens": [named(token) | {"text": piece} for token, piece in pieces],
        "rows": [
            named(token) | {"parent": parent, "score": round(score, 4), "sources": sources}
            for token, parent, score, sources in event.trace.rows
        ],
        "path": event.trace.path,
        "decode_ms": round(event.decode_ms, 3),
    }
