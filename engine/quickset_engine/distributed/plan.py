"""Plans which layers each rank takes, and the memory of all ranks together."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import Self

from ..errors import LoadError
from ..loading.plan import LoadPlan
from ..scheduling.memory import Footprint, Memory
from ..tree import MAX_ROWS
from .layers import Layers, Run


def share_out(
    layers: Sequence[int], fixed: Sequence[int], limits: Sequence[int]
) -> tuple[float, list[range]]:
    """Give each rank a run of layers, so that the fullest is least full. Return its share too.

    All three are in bytes: of each layer, of what each rank holds anyway, and of its memory.
    """
    sums = list(accumulate(layers, initial=0))

    @cache
    def best(rank: int, start: int) -> tuple[float, tuple[int, ...]]:
        if rank == len(limits):
            return (0.0 if start == len(layers) else math.inf), ()
        options = [(math.inf, tuple[int, ...]())]
        for stop in range(start + 1, len(layers) + 1):
            share = (fixed[rank] + sums[stop] - sums[start]) / limits[rank]
            later, stops = best(rank + 1, stop)
            options.append((max(share, later), (stop, *stops)))
        return min(options)

    share, stops = best(0, 0)
    return share, [range(*ends) for ends in pairwise((0, *stops))]


class PipelineMemory(Memory):
    """Rank 0's plan, in which a thing costs its largest share of any rank's room for caches.

    So whatever the scheduler and the prefix store fit into rank 0 fits into every rank.
    """

    def __init__(
        self, ranks: Sequence[Memory], split: Sequence[range], runs: Sequence[Run]
    ) -> None:
        vars(self).update(vars(ranks[0]))
        self.ranks, self.split, self._runs = ranks, split, runs
        self.capacity = min(rank.capacity for rank in ranks)
        self._slot_bytes = [run.slot_bytes() for run in runs]

    def require_room(self) -> None:
        for index, rank in enumerate(self.ranks):
            try:
                rank.require_room()
            except LoadError as error:
                raise LoadError(f"on rank {index}, {error}") from None

    def needed(self, tokens: int) -> int:
        return self._cost([rank.needed(tokens) for rank in self.ranks])

    def prefill_rows(self, past: int, uncomputed: int, hurried: bool) -> int:
        return min(rank.prefill_rows(past, uncomputed, hurried) for rank in self.ranks)

    def block_cost(self, tokens: int) -> int:
        return self._cost([tokens * slot for slot in self._slot_bytes])

    def snapshot_cost(self, tokens: int) -> int:
        return self._cost([run.snapshot_bytes(tokens) for run in self._runs])

    def _cost(self, sizes: Sequence[int]) -> int:
        shares = zip(sizes, self.ranks, strict=True)
        return max(
            size * self.ranks[0].for_caches // max(1, rank.for_caches) for size, rank in shares
        )


@dataclass(frozen=True, kw_only=True)
class PipelinePlan(LoadPlan):
    """Rank 0 also holds the embedding, the head and the drafters, and so takes fewer layers."""

    limits: Sequence[int]  # each rank's memory
    layers: Layers
    split: Sequence[range] | None = None  # fixed once the ranks begin to load

    @classmethod
    def of(cls, plan: LoadPlan, limits: Sequence[int]) -> Self:
        """Spread a plan that has no drafter yet over ranks with these memories."""
        name = plan.checkpoint.name
        if len(layers := Layers(name, plan.target.model)) < len(limits):
            raise LoadError(f"{name} has {len(layers)} layers, too few for {len(limits)} ranks")
        parts = plan.checkpoint, plan.options, plan.traits, plan.target
        return cls(*parts, limits=limits, layers=layers)

    @cached_property
    def memory(self) -> PipelineMemory:
        weights = self.target.weights - Run.of(self.layers.runs).weights + self.drafter.weights
        split = self.split or self._longest_context(weights, self.drafter.footprints)
        first, *others = map(self.run_of, split)
        sizes = [weights + first.weights, *(run.weights for run in others)]
        return self.memory_of(split, sizes, [first.footprint, *self.drafter.footprints])

    def memory_of(
        self, split: Sequence[range], weights: Sequence[int], footprints: Sequence[Footprint]
    ) -> PipelineMemory:
        """Plan from each rank's weights, and the footprints of all that rank 0 holds."""
        runs = [self.run_of(layers) for layers in split]
        ranks = [
            self._rank(rank, weights[rank], [run.footprint] if rank else footprints)
            for rank, run in enumerate(runs)
        ]
        return PipelineMemory(ranks, split, runs)

    def run_of(self, layers: range) -> Run:
        return Run.of(self.layers.runs[layers.start : layers.stop])

    def _longest_context(self, weights: int, footprints: Sequence[Footprint]) -> Sequence[range]:
        """Find the split that fits most tokens, given what rank 0 holds apart from layers."""
        bare = [self._rank(0, weights, footprints)]
        bare += [self._rank(rank, 0, []) for rank in range(1, len(self.limits))]

        def split_for(tokens: int) -> tuple[float, list[range]]:
            layers = [run.weights + run.footprint(tokens, MAX_ROWS) for run in self.layers.runs]
            fixed = [rank.peak(tokens) + rank.buffer_cache for rank in bare]
            return share_out(layers, fixed, self.limits)

        lengths = range(bare[0].context + 1)
        return split_for(max(0, bisect.bisect(lengths, 1.0, key=lambda n: split_for(n)[0]) - 1))[1]

    def _rank(self, rank: int, weights: int, footprints: Sequence[Footprint]) -> Memory:
        shape = replace(self.shape, vocab=0) if rank else self.shape
        options = replace(self.options, memory=self.limits[rank])
        return Memory(options, self.traits, shape, weights, footprints)
