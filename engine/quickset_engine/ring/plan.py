"""Which layers each rank takes, and the memory plan of all ranks together."""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import accumulate, chain, pairwise

from ..backends import Traits
from ..errors import LoadError
from ..models import Checkpoint
from ..options import Options
from ..scheduling.fit import Choice, Fit
from ..scheduling.memory import Footprint, Memory
from ..tree import MAX_ROWS
from .layers import Layers, Run


def share_out(
    layers: Sequence[int], fixed: Sequence[int], limits: Sequence[int]
) -> tuple[float, list[range]]:
    """A run of layers for each rank, such that the fullest rank is least full, and how full it is.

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


class RingMemory(Memory):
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


class RingFit(Fit):
    """Rank 0 also holds the embedding, the head and the drafters, and so takes fewer layers."""

    def __init__(
        self, checkpoint: Checkpoint, options: Options, traits: Traits, limits: Sequence[int]
    ) -> None:
        self._limits = limits
        self._split: Sequence[range] | None = None
        self._choices: Iterator[Choice] | None = None
        super().__init__(checkpoint, options, traits)

    @cached_property
    def layers(self) -> Layers:
        name = self._checkpoint.name
        if len(layers := Layers(name, self._target.model)) < len(self._limits):
            raise LoadError(
                f"{name} has {len(layers)} layers, too few for {len(self._limits)} ranks"
            )
        return layers

    def fix_split(self) -> Sequence[range]:
        """Fix the split that suits the best drafter. It stays if that one then fails to load."""
        choices = super().choices()
        first = next(choices)
        assert isinstance(first.memory, RingMemory)
        first.memory.require_room()
        self._split, self._choices = first.memory.split, chain([first], choices)
        return self._split

    def choices(self) -> Iterator[Choice]:
        return self._choices or super().choices()

    def run_of(self, layers: range) -> Run:
        return Run.of(self.layers.runs[layers.start : layers.stop])

    def measured(self, weights: Sequence[int], footprints: Sequence[Footprint]) -> RingMemory:
        """From each rank's weights as loaded, and the footprints of all that rank 0 holds."""
        assert self._split
        return self._memory(self._split, weights, footprints)

    def _plan(self, weights: int, footprints: Sequence[Footprint]) -> RingMemory:
        weights += self._target.weights - Run.of(self.layers.runs).weights
        split = self._split or self._longest_context(weights, footprints)
        first, *others = map(self.run_of, split)
        sizes = [weights + first.weights, *(run.weights for run in others)]
        return self._memory(split, sizes, [first.footprint, *footprints])

    def _longest_context(self, weights: int, footprints: Sequence[Footprint]) -> Sequence[range]:
        """`weights` and `footprints` are what rank 0 holds apart from layers."""
        bare = [self._rank(0, weights, footprints)]
        bare += [self._rank(rank, 0, []) for rank in range(1, len(self._limits))]

        def split_for(tokens: int) -> tuple[float, list[range]]:
            layers = [run.weights + run.footprint(tokens, MAX_ROWS) for run in self.layers.runs]
            fixed = [rank.peak(tokens) + rank.buffer_cache for rank in bare]
            return share_out(layers, fixed, self._limits)

        lengths = range(bare[0].context + 1)
        return split_for(max(0, bisect.bisect(lengths, 1.0, key=lambda n: split_for(n)[0]) - 1))[1]

    def _memory(
        self, split: Sequence[range], weights: Sequence[int], footprints: Sequence[Footprint]
    ) -> RingMemory:
        runs = [self.run_of(layers) for layers in split]
        ranks = [
            self._rank(rank, weights[rank], [run.footprint] if rank else footprints)
            for rank, run in enumerate(runs)
        ]
        return RingMemory(ranks, split, runs)

    def _rank(self, rank: int, weights: int, footprints: Sequence[Footprint]) -> Memory:
        shape = replace(self.shape, vocab=0) if rank else self.shape
        options = replace(self._options, memory=self._limits[rank])
        return Memory(options, self._traits, shape, weights, footprints)
