"""The sources of guesses, and which of them a `--drafter` value means."""

import logging
from collections.abc import Callable

from ...backends import Backend
from ...errors import LoadError
from ...models import Checkpoint, Model, load_model
from ...models.catalog import drafter_for
from .draft_model import ModelDrafter
from .interface import Ask, Drafter
from .lookup import LookupDrafter
from .trained import MAX_QUEUED, has_mtp_head, load_trained
from .watch import Watch

__all__ = ["MAX_QUEUED", "Ask", "Drafter", "Watch", "load_drafters"]

log = logging.getLogger(__name__)

CACHED_BYTES = 32 << 20  # smaller weights stay in the processor's cache


def load_drafters(
    choice: str, target: Checkpoint, model: Model, backend: Backend, require: Callable[[int], None]
) -> tuple[str, list[Drafter]]:
    """What `choice` came to, and its drafters in the order in which they run.

    `require` raises `LoadError` if weights of so many bytes do not fit.
    """
    if choice == "none":
        return choice, []
    if choice == "auto":
        try:
            return load_drafters(_partner(target), target, model, backend, require)
        except LoadError as error:
            log.warning("Drafting by lookup alone: %s", error)
            choice = "lookup"
    if choice == "lookup":
        return choice, [LookupDrafter()]
    draft = Checkpoint(choice)
    if not has_mtp_head(draft):  # of such a checkpoint, the head alone may be read
        require(target.weight_bytes + draft.weight_bytes)
    drafter = load_trained(draft, target, model, backend) or _draft_model(draft, target, backend)
    return choice, [LookupDrafter(), drafter]


def _partner(target: Checkpoint) -> str:
    return drafter_for(target.name) or (target.name if has_mtp_head(target) else "lookup")


def _draft_model(draft: Checkpoint, target: Checkpoint, backend: Backend) -> Drafter:
    ours, theirs = draft.tokenizer.get_vocab(), target.tokenizer.get_vocab()
    if ours != theirs:
        shared = len(ours.items() & theirs.items())
        raise LoadError(
            f"the drafter {draft.name} has another vocabulary than {target.name}:"
            f" of its {len(ours)} tokens and the model's {len(theirs)}, {shared} match"
        )
    # On the CPU kernels a step costs what reading the weights does, and 8 bits guess as well as 16.
    if backend.traits.packs_weights and not draft.bits and draft.weight_bytes > CACHED_BYTES:
        draft.quantize(8)
    if (model := load_model(draft, backend)).no_trees:
        raise LoadError(f"{draft.name} cannot draft trees, because {model.no_trees}")
    return ModelDrafter(model, backend, min(draft.vocab, target.vocab))
