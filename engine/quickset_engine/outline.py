"""A language model before its weights are read."""

from dataclasses import replace

from .backends import planned_traits
from .models import Checkpoint, catalog
from .models.vision import image_format
from .options import Options
from .request import ModelInfo
from .sampling.settings import recommended
from .scheduling.fit import Fit, open_checkpoint
from .scheduling.memory import Memory


def options_for(checkpoint: Checkpoint, options: Options) -> Options:
    """Options that were chosen for another model, as far as they can hold for this one."""
    return replace(
        options,
        drafter=options.drafter if options.drafter in ("none", "lookup") else "auto",
        context=options.context and min(options.context, checkpoint.context),
        quantize=None if checkpoint.bits else options.quantize,
    )


def outline(checkpoint: Checkpoint, options: Options) -> ModelInfo:
    """Enough to prepare a request, on any thread. Only a load settles drafter and capacity."""
    context = options.context or checkpoint.context
    sampling = recommended(checkpoint.folder, catalog.preset_for(checkpoint.name))
    vision = image_format(checkpoint)
    return ModelInfo(
        checkpoint.name, "", context, context, checkpoint.vocab, "", {}, sampling, vision
    )


def refuse_before_download(name: str, options: Options) -> None:
    """Raise `LoadError` if its config alone shows that it cannot be served."""
    checkpoint = open_checkpoint(name, options, config_only=True)
    if not checkpoint.weight_bytes:
        Fit(checkpoint, options, planned_traits()).alone.require_room()


def plan_memory(name: str, options: Options) -> Memory:
    """What a load would take, with its drafter. Raises `LoadError` if it could not succeed."""
    fit = Fit(open_checkpoint(name, options), options, planned_traits())
    fit.alone.require_room()
    return next(fit.choices()).memory
