"""Rank 0's prefix store, which also answers for the other ranks' parts of its entries."""

from typing import cast

from ..cache.blocks import Block, Entry, Snapshot
from ..cache.tiers import Tiers
from .leader import Leader
from .model import BLOCK, SNAPSHOT
from .plan import PipelineMemory


class PipelineTiers(Tiers):
    """It uses memory only, since files on several machines could not be kept in step."""

    def __init__(self, leader: Leader, memory: PipelineMemory) -> None:
        super().__init__(None)
        self._leader, self._memory = leader, memory

    def cost(self, entry: Entry) -> int:
        if isinstance(entry, Block):
            elsewhere = self._memory.block_cost(len(entry.tokens))
        else:
            elsewhere = self._memory.snapshot_cost(cast(Snapshot, entry).length)
        return max(entry.nbytes, elsewhere)

    def drop(self, entry: Entry) -> None:
        for name, ids in entry.tensors.items():
            if name.endswith((BLOCK, SNAPSHOT)):
                self._leader.free(cast(int, ids.flatten()[0].item()))
        super().drop(entry)
