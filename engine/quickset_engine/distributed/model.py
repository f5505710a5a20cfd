"""The model and the caches that rank 0's engine sees."""

import weakref
from collections.abc import Sequence
from itertools import groupby
from typing import cast

import mlx.core as mx

from ..cache import Tensors
from ..cache.tree_cache import Layer, TreeCache
from ..models import Segment
from .layers import Run
from .leader import Leader
from .stage import Stage

# Among a block's or a snapshot's tensors: the id under which the other ranks keep their parts.
BLOCK, SNAPSHOT = "pipeline-block", "pipeline-snapshot"


class FirstStage(Stage):
    """The first layers, the embedding and the head. The other ranks compute what lies between."""

    leader: Leader | None = None

    def connect(self, leader: Leader, run: Run) -> None:
        """Join the pipeline, once the stage has passed its checks. `run` is its planned layers."""
        self.leader, self._run = leader, run

    def footprint(self, tokens: int, rows: int) -> int:
        return self._run.footprint(tokens, rows)

    def new_cache(self) -> TreeCache:
        cache = super().new_cache()
        return PipelineCache(cache.layers, self.leader) if self.leader else cache

    def forward(self, segments: Sequence[Segment]) -> list[mx.array]:
        try:
            return super().forward(segments)
        finally:
            self._hidden = {}

    def _leave(self, x: mx.array) -> None:
        if not (self.leader and (current := self._current)):
            return
        segments = [
            (cast(PipelineCache, s.cache).name, s.tree.tokens, s.tree.parents, s.is_prefill)
            for s in current.segments
        ]
        fields = {"segments": segments, "aux_layers": sorted(current.aux_layers)}
        mx.eval(x)  # so that only the other ranks' time counts as theirs
        outputs = self.leader.run_pass(fields, {str(self.own[-1]): x})
        self._hidden = {int(index): hidden for index, hidden in outputs.items()}


class PipelineCache(TreeCache):
    """Rank 0's layers. The other ranks repeat each call on their cache of the same name.

    Slots and snapshots stay where they were computed, and their ids go into the prefix store. A
    block's id is repeated for each token, so that the store cuts and joins it as it does keys.
    """

    def __init__(self, layers: list[Layer], leader: Leader) -> None:
        super().__init__(layers)
        self.name, self._leader = next(leader.ids), leader
        self._needs_snapshots = any(layer.needs_snapshots for layer in layers)
        weakref.finalize(self, leader.free, self.name)

    def commit(self, path: Sequence[int]) -> None:
        if self.rows:
            self._leader.tell("commit", self.name, list(path))
        super().commit(path)

    def flush(self) -> None:
        self._leader.tell("flush", self.name)
        super().flush()

    def reserve(self, tokens: int) -> None:
        self._leader.tell("reserve", self.name, tokens)
        super().reserve(tokens)

    def slots(self, start: int, end: int) -> Tensors:
        self._leader.tell("slots", self.name, block := next(self._leader.ids), start, end)
        return super().slots(start, end) | {BLOCK: mx.full((1, 1, end - start, 1), block, mx.int64)}

    def snapshot(self) -> Tensors:
        if not self._needs_snapshots:
            return {}
        self._leader.tell("snapshot", self.name, snapshot := next(self._leader.ids))
        return super().snapshot() | {SNAPSHOT: mx.array(snapshot, mx.int64)}

    def restore(self, length: int, tensors: Tensors) -> None:
        own = dict(tensors)
        ids = cast(list[int], own.pop(BLOCK).flatten().tolist())
        blocks = [(block, len(list(slots))) for block, slots in groupby(ids[:length])]
        snapshot = own.pop(SNAPSHOT).item() if SNAPSHOT in own else None
        # The store may have evicted these very blocks just now, to make room for their copy.
        self._leader.tell("restore", self.name, blocks, snapshot, len(ids), before_frees=True)
        super().restore(length, own)
