"""The sources of guesses, and which of them a `--drafter` value means."""

import logging

from ...backends import Ops, reference
from ...errors import LoadError
from ...models import Checkpoint, Model, load_model
from ...models.catalog import drafter_for
from ...scheduling.memory import Memory
from .draft_model import ModelDrafter
from .interface import Ask, Drafter
from .lookup import LookupDrafter
from .trained import MAX_QUEUED, has_mtp_head, load_trained
from .watch import Watch

__all__ = ["MAX_QUEUED", "Ask", "Drafter", "Watch", "load_drafters"]

log = logging.getLogger(__name__)

CACHED_BYTES = 32 << 20  # smaller weights stay in the processor's cache


def load_drafters(
    choice: str, target: Checkpoint, model: Model, ops: Ops, memory: Memory
) -> tuple[str, list[Drafter]]:
    """What `choice` came to, and its drafters in the order in which they run."""
    if choice == "none":
        return choice, []
    if choice == "auto":
        try:
            return load_drafters(_partner(target), target, model, ops, memory)
        except LoadError as error:
            log.warning("Drafting by lookup alone: %s", error)
            choice = "lookup"
    if choice == "lookup":
        return choice, [LookupDrafter()]
    draft = Checkpoint(choice)
    if not has_mtp_head(draft):  # of such a checkpoint, the head alone may be read
        memory.require(target.weight_bytes + draft.weight_bytes)
    drafter = load_trained(draft, target, model, ops) or _draft_model(draft, target, ops)
    return choice, [LookupDrafter(), drafter]


def _partner(target: Checkpoint) -> str:
    return drafter_for(target.name) or (target.name if has_mtp_head(target) else "lookup")


def _draft_model(draft: Checkpoint, target: Checkpoint, ops: Ops) -> Drafter:
    ours, theirs = draft.tokenizer.get_vocab(), target.tokenizer.get_vocab()
    if ours != theirs:
        shared = len(ours.items() & theirs.items())
        raise LoadError(
            f"the drafter {draft.name} has another vocabulary than {target.name}:"
            f" of its {len(ours)} tokens and the model's {len(theirs)}, {shared} match"
        )
    # On the CPU kernels a step costs what reading the weights does, and 8 bits guess as well as 16.
    if ops.matrix is not reference.Matrix and not draft.bits and draft.weight_bytes > CACHED_BYTES:
        draft.quantize(8)
    if (model := load_model(draft, ops)).no_trees:
        raise LoadError(f"{draft.name} cannot draft trees, because {model.no_trees}")
    return ModelDrafter(model, ops, min(draft.vocab, target.vocab))
