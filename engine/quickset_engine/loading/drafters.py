"""Works out what kind a drafter is and what it will take, and loads it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from ..backends import Backend, Traits
from ..checkpoints import Checkpoint
from ..errors import LoadError
from ..models import Model
from ..options import Options
from ..scheduling.memory import Footprint
from ..speculation.drafters import Drafter, trained
from ..speculation.drafters.cross_vocabulary.drafter import CrossVocabularyDrafter
from ..speculation.drafters.draft_model import ModelDrafter
from ..speculation.drafters.lookup import LookupDrafter
from ..tree import MAX_ROWS
from . import catalog
from .estimate import estimate
from .packed_weights import load_packed

log = logging.getLogger(__name__)

TRAINED_BITS = 4  # beside a quantised target, whose passes would else cost little more than a step
# On the CPU kernels a step costs what reading the weights does. At 6 bits a draft model guesses
# nearly as well as at 16, and below that it loses more tokens than it saves time.
DRAFT_BITS = 6
CACHED_BYTES = 32 << 20  # smaller weights stay in the processor's cache
USUAL_CONTEXT = 8192
SAME = 0.99  # of two vocabularies, which within a family often differ in a few control tokens


@dataclass(frozen=True)
class DrafterPlan:
    name: str = "none"  # a value of `--drafter` other than auto
    footprints: Sequence[Footprint] = ()
    checkpoint: Checkpoint | None = None
    kind: trained.Kind | None = None  # None for a draft model
    bits: int | None = None  # that it is quantised to at load
    weights: int = 0


def plan_drafter(
    name: str, target: Checkpoint, traits: Traits, dtype: mx.Dtype, bits: int | None = None
) -> DrafterPlan:
    """Plan for a target with activations of `dtype`. Without `bits`, take the fastest width."""
    lookup = [] if name == "none" else [LookupDrafter().footprint]
    if name in ("none", "lookup"):
        return DrafterPlan(name, lookup)
    draft = catalog.find(name, config_only=True)
    with draft.reading("config.json or weights"):
        if kind := trained.kind_of(draft, target):
            bits = bits or (TRAINED_BITS if target.bits else None)
            weights, footprint = trained.estimate(kind, draft, target, dtype, bits)
            return DrafterPlan(name, [*lookup, footprint], draft, kind, bits, weights)
    found = estimate(draft, traits)
    bits = bits or (DRAFT_BITS if traits.packs_weights and found.weights > CACHED_BYTES else None)
    if bits := None if draft.bits else bits:
        draft.quantize(bits)
        found = estimate(draft, traits)
    footprint = ModelDrafter(found.model, Backend(), draft.vocab, draft.context).footprint
    return DrafterPlan(name, [*lookup, footprint], draft, None, bits, found.weights)


def load_drafters(
    plan: DrafterPlan, target: Checkpoint, model: Model, backend: Backend, options: Options
) -> list[Drafter]:
    """Load the drafters of a plan, in the order in which they run."""
    if not (draft := plan.checkpoint):
        return [LookupDrafter()] if plan.name == "lookup" else []
    before = mx.get_active_memory()
    if plan.kind:
        drafter = trained.load(plan.kind, draft, target, model, backend, plan.bits)
    else:
        drafter = _draft_model(draft, target, backend, options)
    log.info(
        "Drafting with %s (%s), which takes %.0f MB, and %.0f MB more for a conversation of"
        " %d tokens. --drafter changes that: to another model, lookup or none",
        *(draft.name, drafter.name, (mx.get_active_memory() - before) / 1e6),
        *(drafter.footprint(USUAL_CONTEXT, MAX_ROWS) / 1e6, USUAL_CONTEXT),
    )
    return [LookupDrafter(), drafter]


def _draft_model(
    draft: Checkpoint, target: Checkpoint, backend: Backend, options: Options
) -> Drafter:
    if (model := load_packed(draft, backend, options)).no_trees:
        raise LoadError(f"{draft.name} cannot draft trees, because {model.no_trees}")
    sizes = len(draft.tokenizer), len(target.tokenizer)
    if min(sizes) >= SAME * max(sizes):
        shared = draft.tokenizer.get_vocab().items() & target.tokenizer.get_vocab().items()
        if len(shared) >= SAME * max(sizes):
            return ModelDrafter(model, backend, min(draft.vocab, target.vocab), draft.context)
    with draft.reading("tokenizer"):
        return CrossVocabularyDrafter(model, backend, draft, target)
