"""Works out what a prompt's images mean for its cache key, its positions and its chunks."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from ..cache import Cache
from ..cache.prefix import Tokens
from ..images import Image, Tile
from ..models.interface import ImageRows, Segment
from ..tree import Tree
from .tower import VisionTower


class Placement:
    """With positions on three axes, a tile takes up only as many as its longer side has tokens.

    All later text is shifted back by the rest, so a reply's rows need only `shift`.
    """

    def __init__(self, tower: VisionTower, prompt: Sequence[int], images: Sequence[Image]) -> None:
        self.tower, self._family = tower, tower.family
        self.tiles = self._family.tiles(prompt, images)
        self.shift = sum(map(self._shift, self.tiles))
        self._encoded = 0  # the end of the last tile that `is_ready` has begun on
        self._encoding: Iterator[None] = iter(())

    def tiles_from(self, start: int) -> list[Tile]:
        return [tile for tile in self.tiles if tile.end > start]

    def mark(self, tokens: Tokens) -> None:
        """Put an id of each image's own in the place of its placeholders. No token is negative."""
        for tile in self.tiles:
            digest = hashlib.sha256(self._family.fingerprint + tile.image.digest).digest()
            tokens[tile.start : tile.end] = np.frombuffer(digest, np.int64)[0] | -(1 << 63)

    def text(self, tokens: list[int], start: int) -> list[int]:
        """Return the tokens from `start` on, without the placeholders."""
        text = []
        for tile in self.tiles_from(start):
            text += tokens[start : tile.start]
            start = tile.end
        return text + tokens[start:]

    def splits(self, length: int) -> bool:
        """Say whether so many tokens end among rows that can only be computed together."""
        return bool(self._family.two_way) and any(t.start < length < t.end for t in self.tiles)

    def chunk_end(self, first: int, end: int) -> int:
        """A tile whose rows all see each other is a chunk of its own."""
        for tile in self.tiles_from(first)[:1] if self._family.two_way else ():
            return tile.end if tile.start <= first else min(end, tile.start)
        return end

    def is_ready(self, first: int, end: int, scope: str) -> bool:
        """Run one layer of the tower for the tiles between these positions, unless none is left."""
        while next(self._encoding, True):
            tile = next(
                (t for t in self.tiles_from(max(first, self._encoded)) if t.start < end), None
            )
            if not tile:
                return True
            self._encoded, self._encoding = tile.end, self.tower.encode(tile, scope, [])
        return False

    def segment(
        self, cache: Cache, tokens: list[int], first: int, outputs: int, scope: str = ""
    ) -> Segment:
        """Make a chunk of these tokens, at position `first`. This is where the tower runs."""
        end, runs, tokens = first + len(tokens), [], list(tokens)
        shift = sum(self._shift(tile) for tile in self.tiles if tile.end <= first)
        axes = np.tile(np.arange(first, end) + shift, (3, 1))
        for tile in (tile for tile in self.tiles_from(first) if tile.start < end):
            start, stop = max(first, tile.start), min(end, tile.end)
            here, own = (
                slice(start - first, stop - first),
                slice(start - tile.start, stop - tile.start),
            )
            runs.append((here.start, [rows[own] for rows in self.tower.rows(tile, scope)]))
            tokens[here] = [0] * (stop - start)  # for Gemma 4, which embeds them in each layer
            corner = axes[0, here.start] - own.start
            axes[:, here] = corner + np.indices((1, *tile.grid)).reshape(3, -1)[:, own]
            axes[:, here.stop :] += self._shift(tile)
        family = self._family
        images = ImageRows(runs, family.two_way, axes.tolist(), family.sections) if runs else None
        return Segment(cache, Tree.chain(tokens), outputs, True, shift=shift, images=images)

    def _shift(self, tile: Tile) -> int:
        return max(tile.grid) - (tile.end - tile.start) if self._family.sections else 0
