"""The sources of guesses, and which of them a `--drafter` value means."""

import logging

import mlx.core as mx

from ...backends import Backend
from ...errors import LoadError
from ...models import Checkpoint, Model, load_model
from ...tree import MAX_ROWS
from .draft_model import ModelDrafter
from .interface import Ask, Drafter
from .ladder import candidates
from .lookup import LookupDrafter
from .trained import MAX_QUEUED, load_trained
from .translator import Translator
from .watch import Watch

__all__ = ["MAX_QUEUED", "Ask", "Drafter", "Watch", "candidates", "load_drafters"]

log = logging.getLogger(__name__)

USUAL_CONTEXT = 8192
SAME = 0.99  # of two vocabularies


def load_drafters(
    choice: str, bits: int | None, target: Checkpoint, model: Model, backend: Backend
) -> list[Drafter]:
    """Those of a `--drafter` value other than auto, in the order in which they run."""
    if choice in ("none", "lookup"):
        return [LookupDrafter()] if choice == "lookup" else []
    before, draft = mx.get_active_memory(), Checkpoint(choice)
    trained = load_trained(draft, target, model, backend, bits)
    drafter = trained or _draft_model(draft, target, backend, bits)
    log.info(
        "Drafting with %s (%s), which takes %.0f MB, and %.0f MB more for a conversation of"
        " %d tokens. --drafter changes that: to another model, lookup or none",
        *(draft.name, drafter.name, (mx.get_active_memory() - before) / 1e6),
        *(drafter.footprint(USUAL_CONTEXT, MAX_ROWS) / 1e6, USUAL_CONTEXT),
    )
    return [LookupDrafter(), drafter]


def _draft_model(
    draft: Checkpoint, target: Checkpoint, backend: Backend, bits: int | None
) -> Drafter:
    if bits:
        draft.quantize(bits)
    if (model := load_model(draft, backend)).no_trees:
        raise LoadError(f"{draft.name} cannot draft trees, because {model.no_trees}")
    if _share_ids(draft, target):
        return ModelDrafter(model, backend, min(draft.vocab, target.vocab), draft.context)
    with draft.reading("tokenizer"):
        return Translator(model, backend, draft, target)


def _share_ids(draft: Checkpoint, target: Checkpoint) -> bool:
    """Within a family, the vocabularies often differ in a few control tokens."""
    sizes = len(draft.tokenizer), len(target.tokenizer)
    if min(sizes) < SAME * max(sizes):
        return False
    shared = draft.tokenizer.get_vocab().items() & target.tokenizer.get_vocab().items()
    return len(shared) >= SAME * max(sizes)
