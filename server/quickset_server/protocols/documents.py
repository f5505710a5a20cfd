"""Reads the text files and PDFs that are attached to a chat into its messages."""

import codecs
import hashlib
import json
import re
import signal
import subprocess
import sys
import time
from collections import OrderedDict
from typing import NamedTuple, Protocol

import anyio

from quickset_engine.api import RequestError

from ..chat import pdf_text
from ..chat.attachments import Attachment, attachments, replaced
from ..chat.conversation import Chat
from ..chat.privacy import Privacy
from ..http.errors import ApiError
from ..http.limits import MAX_TEXT_BYTES
from ..http.threads import off_loop

MAX_FILES = 1000
PAGE_S, PDF_S = 10.0, 30.0  # of the processor's time
REQUEST_S = 60.0  # after which a request begins no further PDF
READERS = 2
KEPT_PDFS, KEPT_CHARACTERS = 4096, 16 << 20

PDF = re.compile(rb"(?s)\A(\xef\xbb\xbf)?\s*%PDF-\d|\A.{0,1024}%PDF-\d\.\d[\r\n]+%[\x80-\xff]{4}")
CHARSET = re.compile(
    r'charset="?(utf-(16|32)(-?[bl]e)?|(windows-|cp|iso-8859-|latin-?|koi8-|euc-|gb)\w+|shift.jis|big5)',
    re.IGNORECASE,
)


class ChatBody(Protocol):
    def chat(self) -> Chat: ...
    def privacy(self) -> Privacy: ...


class Reading(NamedTuple):
    text: str = ""
    problem: str = ""


def document(text: str, **heads: object) -> str:
    """Set a document off from the words around it. Heads are such as its title."""
    given = {name: head for name, head in heads.items() if head and isinstance(head, str)}
    listed = "".join(f" {name}={json.dumps(h, ensure_ascii=False)}" for name, h in given.items())
    return "\n".join([f"<document{listed}>", text.strip("\r\n"), "</document>"])


class Documents:
    """It keeps the text of recent PDFs, because each turn of a conversation brings them again."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[str, bytes], Reading] = OrderedDict()
        self._readers = anyio.Semaphore(READERS)

    async def chat(self, body: ChatBody) -> Chat:
        """Return a body's chat, with its files read. Binary ones stay, since they may be images.

        A PDF's text is reused only in its scope, or the time would tell who else has sent it.
        """
        chat, scope = await off_loop(body.chat), body.privacy().scope
        found = await off_loop(attachments, chat)
        if not (files := sum(attachment.kind == "file" for attachment in found)):
            return chat
        if files > MAX_FILES:
            raise RequestError(f"there are more than {MAX_FILES} files", "messages")
        texts, characters, deadline = [], 0, time.monotonic() + REQUEST_S
        for attachment in found:
            try:
                is_file = attachment.kind == "file"
                text = await self._text(attachment, scope, deadline) if is_file else None
            except RequestError as error:
                texts.append(attachment.line(error))
                continue
            if (characters := characters + len(text or "")) > MAX_TEXT_BYTES:
                problem = f"the files have more than {MAX_TEXT_BYTES:,} characters together"
                raise RequestError(problem, "messages", "context_length_exceeded")
            title = attachment.filename
            texts.append(attachment.unread() if text is None else document(text, title=title))
        return await off_loop(replaced, chat, texts)

    async def _text(self, file: Attachment, scope: str, deadline: float) -> str | None:
        data = await off_loop(file.data)
        if not PDF.match(data):
            return await off_loop(_plain_text, file, data)
        key = scope, (await off_loop(hashlib.sha256, data)).digest()
        if not (reading := self._kept.get(key)):
            async with self._readers:
                if time.monotonic() > deadline:
                    raise ApiError(400, "the PDFs take too long to read together", param="messages")
                reading = await _read_pdf(data)
        self._keep(key, reading)
        if reading.problem:
            raise file.refusal(reading.problem)
        return reading.text

    def _keep(self, key: tuple[str, bytes], reading: Reading) -> None:
        kept = self._kept
        kept[key] = reading
        kept.move_to_end(key)
        while len(kept) > KEPT_PDFS or sum(len(r.text) for r in kept.values()) > KEPT_CHARACTERS:
            kept.popitem(last=False)


async def _read_pdf(data: bytes) -> Reading:
    command = [sys.executable, "-P", pdf_text.__file__, str(PAGE_S), str(PDF_S)]
    done = await anyio.run_process(
        command, input=data, stderr=subprocess.DEVNULL, check=False, start_new_session=True
    )
    if done.returncode == 0:
        return Reading(done.stdout.decode())
    causes = {
        pdf_text.REFUSED: done.stdout.decode(),
        -signal.SIGPROF: "takes too much work to read",
    }
    return Reading(problem=causes.get(done.returncode, "is a damaged PDF"))


def _plain_text(file: Attachment, data: bytes) -> str | None:
    """Return None for a binary file. An encoding is never guessed."""
    encoding = stated[1] if (stated := CHARSET.search(file.media_type)) else "utf-8"
    if data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = json.detect_encoding(data)
    elif data.count(0, 0, 512) > 2 and not encoding.lower().startswith(("utf-16", "utf-32")):
        return None
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except (UnicodeDecodeError, LookupError):
        if b"\0" in data:
            return None
        raise file.refusal(
            f"is not text in {encoding.upper()}. Save it as UTF-8, or name its encoding, as in"
            " data:text/plain;charset=windows-1252;base64,"
        ) from None
