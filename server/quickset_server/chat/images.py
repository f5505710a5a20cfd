"""Takes the images out of a chat's messages, and writes their placeholders into its prompt.

Until then an image travels inside its message's text, as its URL between two marks. So whatever
joins, stores or reorders messages takes it along.
"""

import base64
import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace

from quickset_engine.api import Image, ImageFormat, RequestError

from .conversation import Chat, Json
from .probes.template import QUESTION, TEXT, Template, between

UNSEEN = "[The tool returned something other than text, which this model cannot see.]"
UNSEEN_ATTACHMENT = "[Something other than text was attached, which this model cannot see.]"
MAX_IMAGES = 500
MAX_PIXELS = 1 << 31  # of a request's images together

EDGE = f"Qi{secrets.token_hex(12)}Z"
PLACE = re.compile(rf"( ?){EDGE}(\d+)(first)?{EDGE}")
# The line breaks are those with which parts were joined. Templates put none round an image.
JOINTS = re.compile(rf"\n{{0,2}}({EDGE}\d+{EDGE})\n{{0,2}}")
DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
ADDRESS = re.compile(r"[:.\\~]|^/(?!9j/)")  # a JPEG's base64 begins with a slash too


def attached(url: str) -> str:
    return f"{EDGE}{url}{EDGE}"


class Attached:
    """One chat's images."""

    def __init__(self, images: Sequence[Image], write: Callable[[Image, str, bool], str]) -> None:
        self.shown: list[Image] = []  # in the prompt's order, which may not be the messages'
        self._images = images
        self._write = write

    def place(self, prompt: str) -> str:
        def placeholders(found: re.Match[str]) -> str:
            self.shown.append(image := self._images[int(found[2])])
            return self._write(image, found[1], bool(found[3]))

        return PLACE.sub(placeholders, prompt) if self._images else prompt


class Images:
    """A model without a `form` cannot see, and reads a note instead."""

    def __init__(self, form: ImageFormat | None, template: Template) -> None:
        self._form = form
        if not form:
            return
        image, text = {"type": "image"}, {"type": "text", "text": TEXT}

        def probe(content: str | list[Json]) -> str:
            return template.probe([{"role": "user", "content": content}])

        frame = between(probe([text | {"text": QUESTION}, image, text]), QUESTION, TEXT)
        self._frame = frame if frame.count(form.tag) == 1 else form.frame.format(form.tag)
        # Some templates leave out the space after the speaker's name, if an image comes first.
        spaced = probe(self._frame + TEXT)
        self._is_tight = probe([image, text]) == spaced.replace(f" {self._frame}", self._frame)

    def take(self, chat: Chat) -> tuple[Chat, Attached]:
        """The chat with only its images' numbers in the text, and those images."""
        images: list[Image] = []
        messages = []
        for turn in chat.messages:
            keys = [key for key, text in turn.items() if isinstance(text, str) and EDGE in text]
            messages.append(turn | {key: self._take(turn, key, images) for key in keys})
        if sum(image.pixels for image in images) > MAX_PIXELS:
            raise RequestError(f"the images have over {MAX_PIXELS:,} pixels together", "messages")
        return replace(chat, messages=messages), Attached(images, self._write)

    def _write(self, image: Image, space: str, opens_turn: bool) -> str:
        assert self._form
        text = self._frame.replace(self._form.tag, self._form.text(image))
        return text if opens_turn and self._is_tight else space + text

    def _take(self, turn: Json, key: str, images: list[Image]) -> str:
        pieces, role = turn[key].split(EDGE), turn["role"]
        for index in range(1, len(pieces), 2):
            if not (self._form and key == "content" and role in ("user", "tool")):
                pieces[index] = UNSEEN if role == "tool" else UNSEEN_ATTACHMENT
                continue
            if len(images) == MAX_IMAGES:
                raise RequestError(f"there are more than {MAX_IMAGES} images", "messages")
            where = "a tool's result" if role == "tool" else "a user's message"
            images.append(_read(pieces[index], f"image {len(images) + 1}, in {where},"))
            pieces[index] = f"{EDGE}{len(images) - 1}{EDGE}"
        return re.sub(rf"^{EDGE}\d+", r"\g<0>first", JOINTS.sub(r"\1", "".join(pieces)))


def _read(url: str, name: str) -> Image:
    """The stated media type is often wrong, so the file's own header decides."""
    if header := DATA_URL.match(url):
        url = url[header.end() :]
    elif not url or ADDRESS.search(url[:4096]):
        raise RequestError(
            f"{name} is not a data URL or base64. This server never fetches a URL or opens a file"
            " for a request, so send the image itself",
            "messages",
            "invalid_image_url",
        )
    try:
        return Image(base64.urlsafe_b64decode(url + "=="), name)
    except RequestError:
        raise
    except ValueError:
        raise RequestError(f"{name} is not valid base64", "messages", "invalid_image") from None
