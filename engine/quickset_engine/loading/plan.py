"""The load plan: what will be loaded and what that costs, from configs and headers alone."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, TypeVar

from ..backends import Traits, planned_traits
from ..checkpoints import AdapterCheckpoint, Checkpoint
from ..checkpoints.shape import Shape
from ..errors import LoadError
from ..models.lora import Sizes, linear_sizes
from ..options import Options
from ..request import ModelInfo
from ..sampling.settings import recommended
from ..scheduling.memory import Footprint, Memory
from ..speculation.drafters.trained import has_mtp_head
from ..vision import image_format
from . import catalog
from .adapters import adapter_for
from .drafters import DRAFT_BITS, DrafterPlan, plan_drafter
from .estimate import Estimate, estimate
from .ladder import candidates

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# A drafter starves the context if it leaves less than both: a share of it, and an agent's need.
FAIR_SHARE, AMPLE = 0.75, 32768
LEAST_BITS = 4


@dataclass(frozen=True)
class LoadPlan:
    """`quickset fit` prints a plan, the host admits by it, and `LoadedModel` carries it out."""

    checkpoint: Checkpoint
    options: Options
    traits: Traits
    target: Estimate
    drafter: DrafterPlan = field(default_factory=DrafterPlan)
    lower_rungs: Sequence[str] = ()  # of the ladder, in case this drafter cannot be had

    @staticmethod
    def alone(checkpoint: Checkpoint, options: Options, traits: Traits | None = None) -> "LoadPlan":
        """Plan for the model without a drafter, by default on this machine's back end."""
        traits = traits or planned_traits(kernels=options.kernels)
        if options.quantize:
            checkpoint.quantize(options.quantize)
        if options.context and options.context > checkpoint.context:
            name, context = checkpoint.name, checkpoint.context
            raise LoadError(f"the context of {name} is {context}, not {options.context}")
        return LoadPlan(checkpoint, options, traits, estimate(checkpoint, traits, options.kv_bits))

    @cached_property
    def shape(self) -> Shape:
        stored = self.checkpoint
        return Shape.of(stored.text_config, stored.context, stored.vocab, self.target.dtype.size)

    @cached_property
    def memory(self) -> Memory:
        footprints = [self.target.model.footprint, *self.drafter.footprints]
        return self.memory_with(self.target.weights + self.drafter.weights, footprints)

    @cached_property
    def linear_sizes(self) -> Sizes:
        return linear_sizes(self.target.model.module)

    def adapters(self) -> dict[str, AdapterCheckpoint]:
        """Open the adapters that the options name, and raise a `LoadError` if one does not fit."""
        name, sources = self.checkpoint.name, self.options.adapters
        if sources and (reason := self.target.model.no_trees):
            raise LoadError(f"{name} takes no adapters, because {reason}")
        return {own: adapter_for(name, self.linear_sizes, sources[own]) for own in sources}

    def memory_with(self, weights: int, footprints: Sequence[Footprint]) -> Memory:
        return Memory(self.options, self.traits, self.shape, weights, footprints)

    def with_drafter(self) -> Self:
        """Add the drafter that the options name, or for auto the best one that fits."""
        if self.target.model.no_trees:
            return self
        if self.options.drafter != "auto":
            return self._beside(self.options.drafter)
        stored = self.checkpoint
        shrink = DRAFT_BITS / 16 if self.traits.packs_weights and not stored.bits else 1.0
        return self._descend(candidates(stored.name, stored.config, has_mtp_head(stored), shrink))

    def settle(self, load: Callable[[DrafterPlan], Result]) -> tuple[Self, Result]:
        """Download the drafter and `load` it. If that fails, auto goes on down the ladder."""
        plan, draft = self, self.drafter.checkpoint
        try:
            if draft and catalog.find(self.drafter.name) and not draft.is_whole:
                plan = self._beside(self.drafter.name, self.drafter.bits)  # by its headers now
            return plan, load(plan.drafter)
        except LoadError as error:
            if self.options.drafter != "auto" or not draft:
                raise
            log.warning("Not drafting with %s: %s", self.drafter.name, error)
        return self._descend(self.lower_rungs).settle(load)

    def _descend(self, rungs: Sequence[str]) -> Self:
        """Take the first drafter that does not starve the context, and else lookup."""
        alone = self._beside("none")
        least = min(FAIR_SHARE * alone.memory.capacity, AMPLE)
        for rung, name in enumerate(rungs, 1):
            try:
                full = self._beside(name)
                plan = full if full.memory.capacity >= least else self._beside(name, LEAST_BITS)
            except LoadError as error:
                log.warning("Not drafting with %s: %s", name, error)
                continue
            before, after = alone.memory.capacity, full.memory.capacity
            cost = f"it would cut the context from {before} to {after} tokens"
            if plan.memory.capacity >= least:
                if plan is not full:
                    log.warning("Shrinking %s to %d bits: otherwise %s", name, LEAST_BITS, cost)
                return replace(plan, lower_rungs=rungs[rung:])
            log.warning("Not drafting with %s: %s. --drafter takes it anyway", name, cost)
        log.info("Drafting by lookup alone. --drafter names a model to draft with")
        return plan if (plan := self._beside("lookup")).memory.capacity else alone

    def _beside(self, name: str, bits: int | None = None) -> Self:
        drafter = plan_drafter(name, self.checkpoint, self.traits, self.target.dtype, bits)
        return replace(self, drafter=drafter)


def download(name: str, options: Options, traits: Traits | None = None) -> Checkpoint:
    """Fetch a language model, unless its config shows that it cannot be served."""
    if not (checkpoint := catalog.find(name, config_only=True)).is_whole:
        LoadPlan.alone(checkpoint, options, traits).memory.require_room()
    return catalog.find(name)


def plan_load(name: str, options: Options, traits: Traits | None = None) -> LoadPlan:
    """Download a model if need be, and plan its load. Raise `LoadError` if it cannot fit."""
    plan = LoadPlan.alone(download(name, options, traits), options, traits)
    plan.memory.require_room()
    (plan := plan.with_drafter()).memory.require_room()
    return plan


def describe(checkpoint: Checkpoint, options: Options) -> ModelInfo:
    """Say enough to prepare a request, on any thread. A load settles drafter and capacity."""
    context = options.context or checkpoint.context
    preset = catalog.preset_for(checkpoint.name)
    sampling, vision = recommended(checkpoint.generation_config, preset), image_format(checkpoint)
    info = ModelInfo(
        checkpoint.name, "", context, context, checkpoint.vocab, "", {}, sampling, vision
    )
    return replace(info, without_thinking=preset.get("without_thinking", {}))
