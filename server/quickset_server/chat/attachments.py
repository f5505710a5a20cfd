"""Images, files and sounds in a chat's messages.

Until it is read, an attachment travels inside its message's text, between two marks. So whatever
joins, drops or reorders messages takes it along. `protocols.documents` reads text files and PDFs,
and `images` takes all that is left.
"""

import base64
import re
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from urllib.parse import quote, unquote, unquote_to_bytes

from quickset_engine.api import RequestError

from .conversation import Chat, Json

UNSEEN = "[The tool returned something other than text, which this model cannot see.]"
UNSEEN_ATTACHMENT = "[Something other than text was attached, which this model cannot see.]"
MAX_FILENAME = 300

EDGE = f"Qi{secrets.token_hex(12)}Z"
DATA_URL = re.compile(r"\s*data:([^,]{0,500}?)(;\s*base64)?,", re.IGNORECASE)
ADDRESS = re.compile(r"[:.\\~]|^/(?!9j/|/)")  # in base64, JPEG and UTF-16 begin with a slash too


def attached(url: str, kind: str = "image", filename: str = "", detail: str = "auto") -> str:
    """Write an attachment as it travels. Its kind is image, file, sound or video."""
    return f"{EDGE}{kind} {detail} {quote(filename[:MAX_FILENAME])} {url}{EDGE}"


@dataclass(frozen=True)
class Attachment:
    kind: str
    detail: str
    filename: str
    url: str  # a data URL or bare base64, if it is to be read
    number: int  # among the chat's attachments of its kind
    role: str
    is_new: bool  # the user sent it, and the model has not answered since

    @property
    def name(self) -> str:
        """How an error calls it."""
        which = repr(self.filename) if self.filename else self.number
        return f"{self.kind} {which}, in a user's message,"

    @property
    def media_type(self) -> str:
        """As the client states it, which is often wrong."""
        return header[1] if (header := DATA_URL.match(self.url)) else ""

    def data(self) -> bytes:
        text = self.url
        if header := DATA_URL.match(text):
            text = text[header.end() :]
            if not header[2]:
                return unquote_to_bytes(text)
        elif not text or ADDRESS.search(text[:4096]):
            raise self.refusal(
                "is not a data URL or base64. This server never fetches a URL or opens a file"
                f" for a request, so send the {self.kind} itself",
                "_url",
            )
        digits = "".join(unquote(text).split()).rstrip("=")
        try:
            return base64.b64decode(digits + "=" * (-len(digits) % 4), b"-_", validate=True)
        except ValueError:
            raise self.refusal("is not valid base64") from None

    def refusal(self, problem: str, suffix: str = "") -> RequestError:
        code = f"invalid_{'image' if self.kind == 'image' else 'file'}{suffix}"
        return RequestError(f"{self.name} {problem}", "messages", code)

    def line(self, refusal: RequestError) -> str:
        """Refuse a new attachment that cannot be taken. Any other becomes a line that says so.

        A client sends its history again with every request, and cannot take back what a tool has
        returned. A refusal of those would end its conversation.
        """
        if self.is_new:
            raise refusal
        return UNSEEN if self.role == "tool" else UNSEEN_ATTACHMENT

    def unread(self) -> str:
        return attached(self.url, self.kind, self.filename, self.detail)


def attachments(chat: Chat) -> list[Attachment]:
    history = chat.messages[:-1] if chat.continues else chat.messages
    answered = max((i for i, turn in enumerate(history) if turn["role"] == "assistant"), default=-1)
    found, numbers = [], Counter[str]()
    for index, turn in enumerate(chat.messages):
        is_new = turn["role"] == "user" and index > answered
        for _, pieces in _split(turn):
            for kind, detail, filename, url in (piece.split(" ", 3) for piece in pieces[1::2]):
                numbers[kind] += 1
                place = numbers[kind], turn["role"], is_new
                found.append(Attachment(kind, detail, unquote(filename), url, *place))
    return found


def replaced(chat: Chat, texts: Iterable[str]) -> Chat:
    """Put a text in the place of each of the chat's `attachments`."""
    rest, messages = iter(texts), [dict(turn) for turn in chat.messages]
    for turn in messages:
        for key, pieces in _split(turn):
            turn[key] = "".join(next(rest) if i % 2 else piece for i, piece in enumerate(pieces))
    return replace(chat, messages=messages)


def _split(turn: Json) -> Iterator[tuple[str, list[str]]]:
    for key, text in turn.items():
        if isinstance(text, str) and EDGE in text:
            yield key, text.split(EDGE)
