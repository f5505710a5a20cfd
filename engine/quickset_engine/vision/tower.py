"""A model's vision tower, which is loaded for the first image and may be dropped again."""

import logging
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx

from ..backends import Backend
from ..images import Image, Tile
from ..models import seam
from .family import PROMPTS, RECENT_BYTES, Family
from .tower_ops import load_tower

log = logging.getLogger(__name__)

ImageKey = tuple[str, bytes]  # a scope and a digest; time would show that another scope had sent it


class VisionTower:
    def __init__(self, family: Family, backend: Backend) -> None:
        self.family = family
        self.encoded = 0  # tiles, since the start
        self._backend = backend
        self._tower: tuple[seam.Module, mx.Dtype] | None = None
        self._outputs: list[mx.array] = []
        self._prepared: OrderedDict[ImageKey, list[Any]] = OrderedDict()
        self._recent: OrderedDict[tuple[ImageKey, int], list[mx.array]] = OrderedDict()

    @property
    def nbytes(self) -> int:
        """The bytes that the tower holds now."""
        return self.family.weight_bytes + self._recent_bytes if self._tower else 0

    def needed(self, tiles: Sequence[Tile]) -> int:
        """Return the most bytes that it takes while it encodes these tiles, one at a time."""
        return self.family.tower_bytes([tile.grid for tile in tiles], self._backend.traits)

    def encode(self, tile: Tile, scope: str, rows: list[mx.array]) -> Iterator[None]:
        """Fill `rows` with a tile's, and pause after each layer so that others can have a turn."""
        key = (scope, tile.image.digest), tile.index
        if not (found := self._recent.pop(key, None)):
            if not self._tower:
                log.info("Loading the vision tower of %s", self.family.checkpoint.name)
                self._tower = load_tower(self.family, self._backend, self._outputs)
            model, dtype = self._tower
            self._outputs.clear()
            found = self.family.encode(model, self._input(tile.image, tile.index, scope), dtype)
            assert len(found[0]) == tile.end - tile.start
            layers, self._outputs[:] = self._outputs[::-1], []
            while layers:  # one at a time, so that only one layer's activations are alive
                mx.eval(layers.pop())
                yield
            mx.eval(found)
            self.encoded += 1
        self._recent[key] = rows[:] = found
        while len(self._recent) > PROMPTS and self._recent_bytes > RECENT_BYTES:
            self._recent.popitem(last=False)

    def rows(self, tile: Tile, scope: str = "") -> list[mx.array]:
        rows: list[mx.array] = []
        for _ in self.encode(tile, scope, rows):
            pass
        return rows

    def unload(self) -> None:
        self._tower = None
        self._prepared.clear()
        self._recent.clear()

    @property
    def _recent_bytes(self) -> int:
        return sum(array.nbytes for rows in self._recent.values() for array in rows)

    def _input(self, image: Image, index: int, scope: str) -> Any:
        """An image's pixels are kept until its last tile."""
        key = scope, image.digest
        tiles = self._prepared.pop(key, None) or self.family.at(image.detail).prepare(
            image.decode()
        )
        if index + 1 < len(tiles):
            self._prepared[key] = tiles
        if len(self._prepared) > PROMPTS:
            self._prepared.popitem(last=False)
        return tiles[index]
