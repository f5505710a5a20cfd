"""Bounds the work that one body can ask for, before any of it is parsed.

A JSON parser holds the GIL from start to end, so no thread hides its time from other requests.
That time, and the memory, go by the number of values far more than by bytes.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .errors import ApiError

MAX_BODY_BYTES = 48 << 20
MAX_TEXT_BYTES = 16 << 20  # of a body without its attachments
# What is counted, the characters that stand for one each, and how many a body may have.
TOTALS = (
    ("objects and arrays", b"{[", 100_000),
    ("fields", b":", 250_000),
    ("values", b",", 1_500_000),
)
SMALL_BODY_BYTES = min(most for *_, most in TOTALS)  # within every total, whatever it holds
HOLD_JSON = "arguments", "json", "json_schema", "guided_json"
HOLD_FILES = "url", "image_url", "data", "file_data", "base64", "image", "images"


class Totals:
    """Of all the JSON texts that belong to one body."""

    def __init__(self) -> None:
        self._counts = [0] * len(TOTALS)

    def add(self, text: bytes | bytearray) -> None:
        if len(text) > 256:  # a shorter one may as well count with what its strings hold
            text = _outside_strings(text)
        for index, (kind, marks, most) in enumerate(TOTALS):
            self._counts[index] += sum(map(text.count, marks))
            if self._counts[index] > most:
                raise ApiError(413, f"the body holds more than {most:,} JSON {kind}")


def check_text_size(nbytes: int, fields: Any) -> None:
    """Only attachments may take a body beyond the limit for text, which costs far more per byte."""
    excess = nbytes - MAX_TEXT_BYTES
    if excess > 0 and excess > sum(map(len, inner_texts(fields, HOLD_FILES))):
        raise ApiError(
            413, f"the body is larger than {MAX_TEXT_BYTES >> 20} MiB, attachments aside"
        )


def inner_texts(fields: Any, keys: Sequence[str] = HOLD_JSON) -> Iterator[str]:
    """The strings under these keys. By default, those that hold JSON, which is parsed later."""
    containers = [fields]
    for value in containers:
        if isinstance(value, dict):
            for held in filter(None, map(value.get, keys)):
                texts = held if isinstance(held, list) else [held]
                yield from (text for text in texts if isinstance(text, str))
            value = value.values()
        containers += [inner for inner in value if type(inner) in (dict, list)]


def _outside_strings(text: bytes | bytearray) -> bytes:
    codes = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_inside = np.logical_xor.accumulate(codes == ord('"'))
    return bytes(codes[~is_inside].data)
