"""A follower holds a run of layers and their caches for rank 0, and decides nothing."""

from collections import defaultdict
from collections.abc import Sequence

import mlx.core as mx

from ..cache import Tensors
from ..cache.interface import evaluate_by_layer
from ..cache.tree_cache import TreeCache
from ..models import Segment
from ..tree import Tree
from .link import Message
from .stage import Stage

COMMANDS = "commit", "flush", "reserve", "slots", "snapshot", "restore", "free"


class Follower:
    def __init__(self, stage: Stage) -> None:
        self.caches: defaultdict[int, TreeCache] = defaultdict(stage.new_cache)
        self.stored: dict[int, Tensors] = {}  # blocks and snapshots
        self._stage = stage
        self._copies: list[Tensors] = []  # lazy, until their sources may have been freed

    def run_pass(self, message: Message) -> Message:
        """Return the hidden states for the next rank, with the auxiliary ones so far."""
        fields, before = message.fields, self._stage.own.start - 1
        for name, *arguments in fields["commands"]:
            if name not in COMMANDS:
                raise ValueError(f"there is no command {name!r}")
            getattr(self, name)(*arguments)
        self._evaluate_copies()
        segments = [self._segment(*segment) for segment in fields["segments"]]
        outputs = self._stage.carry(segments, message.arrays[str(before)], fields["aux_layers"])
        mx.eval(outputs)
        aux = {
            index: x for index, x in message.arrays.items() if int(index) in fields["aux_layers"]
        }
        return Message(fields, aux | {str(index): x for index, x in outputs.items()})

    def commit(self, cache: int, path: list[int]) -> None:
        self.caches[cache].commit(path)

    def flush(self, cache: int) -> None:
        self._evaluate_copies()
        self.caches[cache].flush()

    def reserve(self, cache: int, tokens: int) -> None:
        self._evaluate_copies()
        self.caches[cache].reserve(tokens)

    def slots(self, cache: int, block: int, start: int, end: int) -> None:
        self._store(block, self.caches[cache].slots(start, end))

    def snapshot(self, cache: int, snapshot: int) -> None:
        self._store(snapshot, self.caches[cache].snapshot())

    def restore(
        self, cache: int, blocks: Sequence[Sequence[int]], snapshot: int | None, capacity: int
    ) -> None:
        """Restore a cache from so many slots of each block, and from a snapshot."""
        length = sum(count for _, count in blocks)
        tensors = {} if snapshot is None else dict(self.stored[snapshot])
        for name, first in self.stored[blocks[0][0]].items():
            parts = [self.stored[block][name][:, :, :count] for block, count in blocks]
            room = mx.zeros((*first.shape[:2], capacity - length, first.shape[3]), first.dtype)
            tensors[name] = mx.concatenate([*parts, room], axis=2)
        self._copies.append(tensors)
        self.caches[cache].restore(length, tensors)

    def free(self, name: int) -> None:
        self.caches.pop(name, None)
        self.stored.get(name, {}).clear()  # it may be yet to be copied
        self.stored.pop(name, None)

    def _segment(
        self, cache: int, tokens: list[int], parents: list[int], is_prefill: bool
    ) -> Segment:
        tree = Tree(tuple(tokens), tuple(parents))
        return Segment(self.caches[cache], tree, outputs=0, is_prefill=is_prefill)

    def _store(self, name: int, tensors: Tensors) -> None:
        self.stored[name] = {key: mx.contiguous(array) for key, array in tensors.items()}
        self._copies.append(self.stored[name])

    def _evaluate_copies(self) -> None:
        evaluate_by_layer(self._copies)
        self._copies = []
