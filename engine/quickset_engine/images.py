"""Images as a request brings them, and their places in a prompt. Nothing here needs MLX."""

import hashlib
import io
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from .errors import RequestError, one_line

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"
MAX_BYTES = 32 << 20
MAX_PIXELS = 120_000_000
KEPT_PIXELS = 1 << 24  # a larger picture is reduced at once; no tower takes as many
KNOWN_SIZES = 4096
JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"

Grid = tuple[int, int]  # rows and columns
Detail = Literal["low", "auto", "high"]  # how many tokens an image is worth

_sizes: dict[tuple[str, bytes], Grid] = {}  # so that a conversation's next turn decodes nothing
_large = threading.Lock()  # a small file may take half a gigabyte to decode, so those take turns


class Image:
    """The bytes of a file in one of the `FORMATS`. Errors call it by `name`."""

    def __init__(
        self, data: bytes, name: str = "the image", scope: str = "", detail: Detail = "auto"
    ) -> None:
        """Read the file's header. `scope` is that of the request which brings it."""
        self.data, self.name, self.detail = data, name, detail
        self._size: Grid | None = None
        if len(data) > MAX_BYTES:
            raise self.refusal(f"is larger than {MAX_BYTES >> 20} MiB")
        self.digest = hashlib.sha256(hashlib.sha256(data).digest() + detail.encode()).digest()
        self._key = scope, self.digest  # or the time would show that another scope had sent it
        with self._opened(data) as picture:
            self.pixels: int = picture.width * picture.height
        if self.pixels > MAX_PIXELS:
            raise self.refusal(f"has more than {MAX_PIXELS:,} pixels")

    def measure(self) -> Grid:
        """The height and width of `decode`'s result. So a damaged file is refused here."""
        if not (size := self._size or _sizes.get(self._key)):
            if len(_sizes) >= KNOWN_SIZES:
                _sizes.clear()
            with _large if self.pixels > KEPT_PIXELS else nullcontext():
                picture = self.decode()
            size = _sizes[self._key] = picture.height, picture.width
        self._size = size
        return size

    def decode(self) -> "Picture":
        """As a viewer shows it: upright, in RGB, on white. Of an animation, the first frame."""
        try:
            return self._decode(self.data)
        except RequestError:
            if not self.data.startswith(JPEG_START):
                raise
            # Some cameras leave out a JPEG's end marker. If no more than that is missing, the
            # decoder ignores any bytes that are put before it.
            data = self.data.removesuffix(JPEG_END[:1])
            picture = self._decode(data + JPEG_END)
            if picture != self._decode(data + bytes(range(64, 128)) + JPEG_END):
                raise
            return picture

    def _decode(self, data: bytes) -> "Picture":
        from PIL import Image, ImageOps

        with self._opened(data) as picture:
            picture.load()
            with suppress(Exception):  # a viewer shows a picture whose EXIF block is garbled
                ImageOps.exif_transpose(picture, in_place=True)
            if picture.mode[0] in "IF":
                picture = Image.fromarray(_eight_bits(np.asarray(picture)))
            picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
        if self.pixels > KEPT_PIXELS:
            picture = picture.reduce(math.ceil(math.sqrt(self.pixels / KEPT_PIXELS)))
        if picture.mode == "RGB":
            return picture
        paper = Image.new("RGB", picture.size, "white")
        paper.paste(picture, mask=picture)
        return paper

    def refusal(self, problem: str) -> RequestError:
        return RequestError(f"{self.name} {problem}", "messages", "invalid_image")

    @contextmanager
    def _opened(self, data: bytes) -> Iterator["Picture"]:
        from PIL import Image, PngImagePlugin, UnidentifiedImageError

        PngImagePlugin.MAX_TEXT_CHUNK = MAX_BYTES  # editors write many megabytes of XMP
        try:
            yield Image.open(io.BytesIO(data), formats=FORMATS)
        except UnidentifiedImageError:
            raise self.refusal("is not a PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF file") from None
        except Image.DecompressionBombError:
            raise self.refusal(f"has more than {MAX_PIXELS:,} pixels") from None
        except Exception as error:  # decoders raise many kinds
            raise self.refusal(f"is damaged: {one_line(error)}") from None


def _eight_bits(grey: np.ndarray) -> np.ndarray:
    """Scale deep greys, which `convert` would clip. Those of 32 bits have no set range."""
    if grey.itemsize == 2:
        return np.asarray(grey >> 8, np.uint8)
    grey = np.nan_to_num(grey.astype(np.float32), posinf=0, neginf=0)
    return np.asarray(np.rint((grey - grey.min()) * (255 / (np.ptp(grey) or 1))), np.uint8)


@dataclass(frozen=True)
class Tile:
    """A run of placeholders in a prompt, and the part of an image that takes their place."""

    image: Image
    index: int  # among the image's tiles
    start: int
    grid: Grid  # of tokens

    @property
    def end(self) -> int:
        return self.start + math.prod(self.grid)


class ImageFormat(ABC):
    """How a model's prompts hold images. Any thread may ask."""

    token: int  # the placeholder
    tag: str  # what a chat template writes for an image, and `text` replaces
    frame = "{}"  # round the tag, for a template that takes no images

    @abstractmethod
    def grids(self, size: Grid) -> list[Grid]:
        """Of each tile, for an image of this height and width."""

    @abstractmethod
    def placeholders(self, size: Grid) -> str:
        """One for each row that such an image becomes, with the tags between them."""

    def at(self, detail: Detail) -> Self:
        """Return the format for images of this detail."""
        return self

    def grids_of(self, image: Image) -> list[Grid]:
        return self.at(image.detail).grids(image.measure())

    def text(self, image: Image) -> str:
        """What stands for an image in a prompt."""
        size = image.measure()
        try:
            return self.at(image.detail).placeholders(size)
        except ValueError as error:
            raise image.refusal(f"has a shape that this model cannot take: {error}") from None

    def tiles(self, prompt: Sequence[int], images: Sequence[Image]) -> list[Tile]:
        places, tiles, taken = np.flatnonzero(np.equal(prompt, self.token)), [], 0
        for image in images:
            for index, grid in enumerate(self.grids_of(image)):
                count = math.prod(grid)
                run = places[taken : taken + count]
                if len(run) < count or run[-1] - run[0] >= count:
                    raise image.refusal("has no place in the prompt")
                tiles.append(Tile(image, index, int(run[0]), grid))
                taken += count
        if taken < len(places):
            raise RequestError("the prompt has places for more images than were given", "prompt")
        return tiles
