"""A program that turns the PDF on its standard input into text. `protocols.documents` runs it.

A small PDF can ask for minutes of work and gigabytes of memory. A process of its own can be held
to limits, takes no time from the engine's interpreter, and keeps the file's words out of the log.
It imports nothing of Quickset's, so that it starts quickly.
"""

import io
import resource
import signal
import sys
import time
from collections.abc import Iterator

import pypdf

MAX_MEMORY = 1 << 30
MAX_CHARACTERS = 4_000_000
REFUSED = 3  # the exit status when what is printed is the cause, and not the text


class Unreadable(Exception):
    pass


def pages(data: bytes, page_s: float, total_s: float) -> Iterator[str]:
    """The timer counts the processor's time, and its signal ends the process."""

    def allow_a_page() -> None:
        left = max(total_s - time.process_time(), 0.001)
        signal.setitimer(signal.ITIMER_PROF, min(page_s, left))

    allow_a_page()
    reader, characters = pypdf.PdfReader(io.BytesIO(data)), 0
    for page in reader.pages:
        allow_a_page()
        text = "\n".join([page.extract_text().strip(), *_filled_in(page)]).strip()
        if (characters := characters + len(text)) > MAX_CHARACTERS:
            raise Unreadable(f"has more than {MAX_CHARACTERS:,} characters")
        yield text


def _filled_in(page: pypdf.PageObject) -> Iterator[str]:
    """What people type into a form, or add as a comment, is not part of the page's own text."""
    for reference in page.annotations or ():
        if isinstance(note := reference.get_object(), pypdf.generic.DictionaryObject):
            if value := note.get_inherited("/V"):
                yield f"{note.get_inherited('/T', 'Field')}: {value}"
            elif note.get("/Subtype") != "/Link" and note.get("/Contents"):
                yield f"Comment: {note['/Contents']}"


def text_of(data: bytes, page_s: float, total_s: float) -> str:
    try:
        texts = list(pages(data, page_s, total_s))
    except pypdf.errors.FileNotDecryptedError:
        raise Unreadable("is locked with a password") from None
    except (MemoryError, pypdf.errors.LimitReachedError):
        raise Unreadable("takes too much work to read") from None
    if not any(texts):
        raise Unreadable("has no text, as a scan has none. Send its pages as images")
    return "\n\n".join(
        f"[Page {number}]\n{text}" if text else f"[Page {number} has no text.]"
        for number, text in enumerate(texts, 1)
    )


def main() -> None:
    if sys.platform == "linux":  # macOS has no such limit, so pypdf's own limits hold there
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    try:
        text, status = text_of(sys.stdin.buffer.read(), *map(float, sys.argv[1:])), 0
    except Unreadable as cause:
        text, status = str(cause), REFUSED
    sys.stdout.buffer.write(text.encode(errors="replace"))
    sys.exit(status)


if __name__ == "__main__":
    main()
