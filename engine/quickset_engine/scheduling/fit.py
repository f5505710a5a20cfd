"""What fits in memory, and with which drafter, from the configs alone."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..backends import Traits
from ..errors import LoadError
from ..models import Checkpoint
from ..models.sketch import Shape, sketch
from ..options import Options
from ..speculation.drafters import candidates
from ..speculation.drafters.lookup import LookupDrafter
from ..speculation.drafters.sketch import sketch_drafter
from ..speculation.drafters.trained import has_mtp_head
from .memory import Footprint, Memory

log = logging.getLogger(__name__)

# A drafter starves the context if it leaves less than both: a share of it, and an agent's need.
FAIR_SHARE, AMPLE = 0.75, 32768
LEAST_BITS = 4


class Choice(NamedTuple):
    drafter: str  # a value of `--drafter` other than auto
    bits: int | None  # that it is quantised to at load
    memory: Memory


def open_checkpoint(name: str, options: Options, config_only: bool = False) -> Checkpoint:
    checkpoint = Checkpoint(name, config_only)
    if options.quantize:
        checkpoint.quantize(options.quantize)
    if options.context and options.context > checkpoint.context:
        raise LoadError(f"the context of {name} is {checkpoint.context}, not {options.context}")
    return checkpoint


class Fit:
    """No weight is fetched or read."""

    def __init__(self, checkpoint: Checkpoint, options: Options, traits: Traits) -> None:
        self._checkpoint, self._options, self._traits = checkpoint, options, traits
        self._target = target = sketch(checkpoint, traits, options.kv_bits)
        self.takes_trees = not target.model.no_trees
        self.shape = Shape.of(checkpoint, target.dtype)
        self.alone = self._plan(0, [])

    @property
    def plain(self) -> Choice:
        return Choice("none", None, self.alone)

    def choices(self) -> Iterator[Choice]:
        """The drafters to try, the best first. The last is one that needs no weights."""
        if (name := self._options.drafter) != "auto":
            yield self._choice(name)
            return
        target, least = self._checkpoint, min(FAIR_SHARE * self.alone.capacity, AMPLE)
        *better, last = candidates(target.name, target.config, has_mtp_head(target))
        for name in better:
            try:
                choice = self._choice(name)
                full = choice.memory.capacity
                choice = choice if full >= least else self._choice(name, LEAST_BITS)
            except LoadError as error:
                log.warning("Not drafting with %s: %s", name, error)
                continue
            cost = f"it would cut the context from {self.alone.capacity} to {full} tokens"
            if choice.memory.capacity < least:
                log.warning("Not drafting with %s: %s. --drafter takes it anyway", name, cost)
                continue
            if full < least:
                log.warning("Shrinking %s to %d bits: otherwise %s", name, LEAST_BITS, cost)
            yield choice
        log.info("Drafting by lookup alone. --drafter names a model to draft with")
        yield self._choice(last)

    def _choice(self, name: str, bits: int | None = None) -> Choice:
        if name == "none":
            return self.plain
        weights = 0
        footprints: list[Footprint] = [LookupDrafter().footprint]
        if name != "lookup":
            draft = Checkpoint(name, config_only=True)
            found = sketch_drafter(draft, self._checkpoint, self._traits, self._target.dtype, bits)
            bits, weights = found.bits, found.weights
            footprints.append(found.footprint)
        return Choice(name, bits, self._plan(weights, footprints))

    def _plan(self, weights: int, footprints: Sequence[Footprint]) -> Memory:
        """For the target, and drafters of these sizes."""
        weights, footprint = weights + self._target.weights, self._target.model.footprint
        return Memory(self._options, self._traits, self.shape, weights, [footprint, *footprints])
