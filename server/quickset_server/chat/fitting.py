"""Refuses a text that cannot fit the context, without tokenising all of it."""

from collections.abc import Callable, Sized

from quickset_engine.api import RequestError

SHORT = 1 << 19  # bytes, which a tokenizer takes in about half a second and 100 MB
PIECE = 1 << 15  # characters
CUT = 16  # the most tokens that a cut between two pieces is taken to add


def check_fits(text: str, encode: Callable[[str], Sized], context: int, param: str) -> None:
    """Count a long text's tokens piece by piece, until they are too many.

    A text that passes may still be a little too long, which the tokens of the whole will show.
    """
    if len(text) <= SHORT and len(text.encode(errors="replace")) <= SHORT:
        return
    tokens = 0
    for start in range(0, len(text), PIECE):
        tokens += len(encode(text[start : start + PIECE])) - CUT
        if tokens > context:
            estimate = tokens * len(text) // min(len(text), start + PIECE)
            raise RequestError(
                f"{param} has about {estimate} tokens, and the context holds {context}",
                param,
                "context_length_exceeded",
            )
