"""What a drafter would take, from its config."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from ...backends import Backend, Traits
from ...cache.kv import KeyValues
from ...models import Checkpoint, metadata
from ...models.seam import Module
from ...models.sketch import sketch, weight_bytes
from .draft_model import ModelDrafter
from .trained import assistant, block, eagle, is_mtp, mtp, weights
from .trained.config import BlockConfig, Settings
from .trained.context import tapped_footprint

TRAINED_BITS = 4  # beside a quantised target, whose passes would else cost little more than a step
# On the CPU kernels a step costs what reading the weights does. At 6 bits a draft model guesses
# nearly as well as at 16, and below that it loses more tokens than it saves time.
DRAFT_BITS = 6
CACHED_BYTES = 32 << 20  # smaller weights stay in the processor's cache


class DrafterSketch(NamedTuple):
    bits: int | None  # that it is to be quantised to
    weights: int
    footprint: Callable[[int, int], int]


def sketch_drafter(
    draft: Checkpoint, target: Checkpoint, traits: Traits, dtype: mx.Dtype, bits: int | None = None
) -> DrafterSketch:
    """`dtype` is the target's. Without `bits`, at the width that is fastest."""
    with draft.reading("config.json or weights"):
        settings = Settings(draft.config | draft.text_config)
        is_assistant = draft.config.get("model_type") in assistant.MODEL_TYPES
        is_eagle = eagle.is_eagle(draft.config)
        if not (is_assistant or is_eagle or settings.taps or is_mtp(draft, target)):
            return _draft_model(draft, traits, bits)
        bits = bits or (TRAINED_BITS if target.bits else None)
        module: Module
        windows: Sequence[int | None]
        if is_assistant:
            module, windows, taps = assistant.Assistant(draft.config), [], 1
        elif is_eagle:
            layers = metadata.number(target.text_config, "num_hidden_layers")
            head = eagle.EagleConfig.read(draft.config, layers)
            module, _ = eagle.build(head, weights.read_tensors(draft.folder))
            windows, taps = head.windows, len(head.taps)
        elif settings.taps:
            config = BlockConfig.read(draft.config)
            module, _ = block.build(config, weights.read_tensors(draft.folder))
            windows, taps = [layer.window for layer in config.layers], len(config.taps)
        else:
            module = mtp.Head(draft.text_config)
            windows, taps = [None] * len(module.layers), 1
        module.set_dtype(dtype)
        if bits:
            weights.quantize(module, bits)
        return DrafterSketch(bits, weight_bytes(module), _footprint(settings, windows, taps, dtype))


def _draft_model(draft: Checkpoint, traits: Traits, bits: int | None) -> DrafterSketch:
    whole = sketch(draft, traits)
    bits = bits or (DRAFT_BITS if traits.packs_weights and whole.weights > CACHED_BYTES else None)
    if bits := None if draft.bits else bits:
        (draft := copy.copy(draft)).quantize(bits)
    found = sketch(draft, traits) if bits else whole
    drafter = ModelDrafter(found.model, Backend(), draft.vocab, draft.context)
    return DrafterSketch(bits, found.weights, drafter.footprint)


def _footprint(
    settings: Settings, windows: Sequence[int | None], taps: int, dtype: mx.Dtype
) -> Callable[[int, int], int]:
    number = partial(metadata.number, settings.values)
    width, heads = number("hidden_size"), number("num_attention_heads")
    slot = 1, number("num_key_value_heads") or heads, 1, number("head_dim") or width // heads
    layers = [KeyValues(window) for window in windows]
    for layer in layers:
        layer.write(0, mx.zeros(slot, dtype), mx.zeros(slot, dtype))
    return partial(tapped_footprint, layers, taps * width * dtype.size)
