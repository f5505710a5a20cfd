"""LongRoPE, which Phi uses: a text has one set of frequencies up to a length, and another beyond.

The switch applies to the whole text. So when a sequence crosses that length, or resumes from a
prefix that a text on the other side of it left in the cache, its history is computed again.
"""

from collections.abc import Sequence
from typing import cast

import mlx.core as mx

from ..backends import Backend
from ..cache.interface import Tensors
from ..cache.kv import KeyValues
from ..cache.tree_cache import TreeCache
from ..tree import Tree
from . import seam
from .interface import Segment
from .rope import LongRoPE, switch_length
from .tree_model import TreeModel

CHUNK = 256  # rows of history in one pass
SIDE, SIDES = "side", (False, True, None)


class LongRopeCache(TreeCache):
    """Beside the model's layers it has a ledger, which is stored and restored like one of them.

    A slot of the ledger holds a token, and whether the token's keys have the long frequencies.
    """

    def __init__(self, layers: Sequence[KeyValues], switch: int) -> None:
        self.ledger = KeyValues()
        super().__init__([*layers, self.ledger])
        self.switch = switch
        self.is_long: bool | None = None  # of all slots; None if they differ

    def snapshot(self) -> Tensors:
        """Windows note their own side, since the stored ledger may be another text's."""
        windows = super().snapshot()
        return windows and {**windows, SIDE: mx.array([SIDES.index(self.is_long)])}

    def restore(self, length: int, tensors: Tensors) -> None:
        super().restore(length, {name: own for name, own in tensors.items() if name != SIDE})
        sides = {SIDES[cast(int, tensors[SIDE].item())]} if SIDE in tensors else set()
        if any(not layer.needs_snapshots for layer in self.layers[:-1]) and length:
            kinds = self.ledger.buffers[0][0, 0, :length, 1]
            sides |= {bool(kinds.min()), bool(kinds.max())}
        self.is_long = sides.pop() if len(sides) == 1 else None


class LongRopeModel(TreeModel):
    switches_rope = True

    def __init__(self, module: seam.Module, backend: Backend) -> None:
        super().__init__(module, backend)
        self._ropes = [rope for rope in module.modules() if isinstance(rope, LongRoPE)]
        self._switch = switch_length(module)

    def new_cache(self) -> LongRopeCache:
        return LongRopeCache(cast(list[KeyValues], super().new_cache().layers), self._switch)

    def forward(self, segments: Sequence[Segment]) -> list[mx.array]:
        """Short texts and long ones take a pass each."""
        logits: dict[int, mx.array] = {}
        sides = [self._is_long(segment) for segment in segments]
        for is_long in sorted(set(sides)):
            own = {i: segment for i, segment in enumerate(segments) if sides[i] == is_long}
            for rope in self._ropes:
                rope.is_long = is_long
            if self.replayer:
                self.replayer.variant = is_long
            for segment in own.values():
                self._convert(cast(LongRopeCache, segment.cache), is_long)
            logits |= zip(own, self._forward(list(own.values()), is_long), strict=True)
        return [logits[index] for index in range(len(segments))]

    def _is_long(self, segment: Segment) -> bool:
        cache = cast(LongRopeCache, segment.cache)
        if cache.rows:  # a draft model's tree grows as it began
            return bool(cache.is_long)
        known = len(segment.tree) if segment.is_prefill else 1
        return max(cache.length + known, segment.prefill_end) > self._switch

    def _forward(self, segments: Sequence[Segment], is_long: bool) -> list[mx.array]:
        for segment in segments:
            cache = cast(LongRopeCache, segment.cache)
            tokens = segment.anchor
            tokens = mx.array(segment.tree.tokens[cache.rows :]) if tokens is None else tokens
            tokens = tokens.astype(mx.int32).reshape(1, 1, -1, 1)
            slots = mx.concatenate([tokens, mx.full(tokens.shape, is_long, mx.int32)], axis=-1)
            cache.ledger.write(cache.rows, slots)
        logits = super().forward(segments)
        mx.async_eval([cast(LongRopeCache, s.cache).ledger.arrays for s in segments])
        return logits

    def _convert(self, cache: LongRopeCache, is_long: bool) -> None:
        """Overwrite the history's slots. Those beyond the switch are long already."""
        was_long, cache.is_long = cache.is_long, is_long
        if was_long == is_long or not (length := cache.length):
            return
        end = min(length, self._switch) if self.is_trimmable else length
        tokens = cast(list[int], cache.ledger.buffers[0][0, 0, :end, 0].tolist())
        subscribers, cache.subscribers = cache.subscribers, ()
        _seek(cache, 0)
        for start in range(0, end, CHUNK):
            chunk = Tree.chain(tokens[start : start + CHUNK])
            self._forward([Segment(cache, chunk, outputs=0, is_prefill=True)], is_long)
            cache.commit(range(len(chunk)))
            cache.flush()
        if end < length:
            _seek(cache, length)
        cache.subscribers = subscribers


def tree_model(module: seam.Module, backend: Backend) -> TreeModel:
    return (LongRopeModel if switch_length(module) else TreeModel)(module, backend)


def _seek(cache: LongRopeCache, length: int) -> None:
    cache.length = length
    for layer in cast(list[KeyValues], cache.layers):
        layer.past = length
