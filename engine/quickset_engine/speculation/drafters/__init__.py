"""The sources of guesses, and which of them a `--drafter` value means."""

import logging
from collections.abc import Callable

import mlx.core as mx

from ...backends import Backend
from ...errors import LoadError
from ...models import Checkpoint, Model, load_model
from ...tree import MAX_ROWS
from .draft_model import ModelDrafter
from .interface import Ask, Drafter
from .ladder import candidates
from .lookup import LookupDrafter
from .trained import MAX_QUEUED, has_mtp_head, load_trained
from .translator import Translator
from .watch import Watch

__all__ = ["MAX_QUEUED", "Ask", "Drafter", "Watch", "candidates", "load_drafters"]

log = logging.getLogger(__name__)

CACHED_BYTES = 32 << 20  # smaller weights stay in the processor's cache
USUAL_CONTEXT = 8192
SAME = 0.99  # of two vocabularies


def load_drafters(
    choice: str, target: Checkpoint, model: Model, backend: Backend, require: Callable[[int], None]
) -> tuple[str, list[Drafter]]:
    """What `choice` came to, and its drafters in the order in which they run.

    `require` raises `LoadError` if weights of so many bytes do not fit.
    """
    if choice == "none":
        return choice, []
    if choice == "auto":
        *better, choice = candidates(target.name, target.config, has_mtp_head(target))
        for name in better:
            try:
                return load_drafters(name, target, model, backend, require)
            except LoadError as error:
                log.warning("Not drafting with %s: %s", name, error)
        log.info("Drafting by lookup alone. --drafter names a model to draft with")
    if choice == "lookup":
        return choice, [LookupDrafter()]
    before, draft = mx.get_active_memory(), Checkpoint(choice)
    if not has_mtp_head(draft):  # of such a checkpoint, the head alone may be read
        require(target.weight_bytes + draft.weight_bytes)
    drafter = load_trained(draft, target, model, backend) or _draft_model(draft, target, backend)
    log.info(
        "Drafting with %s (%s), which takes %.0f MB, and %.0f MB more for a conversation of"
        " %d tokens. --drafter changes that: to another model, lookup or none",
        *(draft.name, drafter.name, (mx.get_active_memory() - before) / 1e6),
        *(drafter.footprint(USUAL_CONTEXT, MAX_ROWS) / 1e6, USUAL_CONTEXT),
    )
    return choice, [LookupDrafter(), drafter]


def _draft_model(draft: Checkpoint, target: Checkpoint, backend: Backend) -> Drafter:
    # On the CPU kernels a step costs what reading the weights does, and 8 bits guess as well as 16.
    if backend.traits.packs_weights and not draft.bits and draft.weight_bytes > CACHED_BYTES:
        draft.quantize(8)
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
