"""Takes the images out of a chat's messages, and writes their placeholders into its prompt."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from quickset_engine.api import Image, ImageFormat, RequestError

from .attachments import EDGE, Attachment, attachments, replaced
from .conversation import Chat, Json
from .probes.template import QUESTION, TEXT, Template, between

MAX_IMAGES = 500
MAX_PIXELS = 1 << 31  # of a request's images together

PLACE = re.compile(rf"( ?){EDGE}(\d+)(first)?{EDGE}")
# The line breaks are those with which parts were joined. Templates put none round an image.
JOINTS = re.compile(rf"\n{{0,2}}({EDGE}\d+{EDGE})\n{{0,2}}")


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

    def take(self, chat: Chat, scope: str = "") -> tuple[Chat, Attached]:
        """Return the chat with only its images' numbers in the text, and those images."""
        if not (found := attachments(chat)):
            return chat, Attached([], self._write)
        if self._form and len(found) > MAX_IMAGES:
            raise RequestError(f"there are more than {MAX_IMAGES} images", "messages")
        opened = [self._open(attachment, scope) for attachment in found]
        if sum(image.pixels for image in opened if isinstance(image, Image)) > MAX_PIXELS:
            raise RequestError(f"the images have over {MAX_PIXELS:,} pixels together", "messages")
        images: list[Image] = []
        texts = []
        for attachment, image in zip(found, opened, strict=True):
            if isinstance(taken := self._decode(attachment, image), Image):
                images.append(taken)
                taken = f"{EDGE}{len(images) - 1}{EDGE}"
            texts.append(taken)
        messages = [turn | {"content": _tight(turn)} for turn in replaced(chat, texts).messages]
        return replace(chat, messages=messages), Attached(images, self._write)

    def _open(self, attachment: Attachment, scope: str) -> Image | str:
        """Read an image's header, or return the line that stands for it."""
        try:
            if attachment.kind in ("sound", "video"):
                raise attachment.refusal("cannot be used: this server takes no sound or video")
            if not self._form or attachment.role not in ("user", "tool"):
                what = "is not text or a PDF" if attachment.kind == "file" else "cannot be shown"
                raise attachment.refusal(
                    f"{what}, and this model takes no images. Remove it, or ask a model that has"
                    " `image` among its input_modalities in /v1/models"
                )
            name = attachment.name + (" which is not text or a PDF," * (attachment.kind == "file"))
            return Image(attachment.data(), name, scope, cast(Any, attachment.detail))
        except RequestError as error:
            return attachment.line(error)

    def _decode(self, attachment: Attachment, image: Image | str) -> Image | str:
        """Damage, and a shape that the model cannot take, show only when an image is decoded."""
        try:
            if self._form and isinstance(image, Image):
                self._form.text(image)
        except RequestError as error:
            return attachment.line(error)
        return image

    def _write(self, image: Image, space: str, opens_turn: bool) -> str:
        assert self._form
        text = self._frame.replace(self._form.tag, self._form.text(image))
        return text if opens_turn and self._is_tight else space + text


def _tight(turn: Json) -> str:
    return re.sub(rf"^{EDGE}\d+", r"\g<0>first", JOINTS.sub(r"\1", turn["content"]))
