"""Estimates what a model takes, by building it whole and never evaluating it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from ..backends import Backend, Traits
from ..checkpoints import Checkpoint, GgufCheckpoint
from ..models import Model, seam
from ..models.attention import attend
from ..models.build import blank_module, lazy_module
from ..models.gguf_module import gguf_module, held_bytes
from ..models.long_rope import tree_model
from ..models.stock_model import StockModel


@dataclass(frozen=True)
class Estimate:
    weights: int  # bytes, without a vision tower or anything else that mlx-lm leaves on disk
    dtype: mx.Dtype  # of the activations
    model: Model  # for its footprint; it must never be evaluated


def estimate(checkpoint: Checkpoint, traits: Traits, kv_bits: int | None = None) -> Estimate:
    """Go by the headers of the weights if they are here, and else by the config."""
    build: Callable[[Any], seam.Module] = lazy_module if checkpoint.is_whole else blank_module
    if is_gguf := isinstance(checkpoint, GgufCheckpoint):
        build = gguf_module
    with checkpoint.reading("weights" if checkpoint.is_whole else "config.json"):
        module = build(checkpoint)
        tables = [m for m in module.modules() if isinstance(m, seam.EMBEDDINGS)]
        dtype = tables[0](mx.array([0])).dtype if tables else mx.bfloat16
        weights = held_bytes(module, traits, dtype) if is_gguf else seam.weight_bytes(module)
        lazy = replace(
            traits,
            packs_weights=False,
            moves_in_place=False,
            joins_projections=False,
            eval_after=(),
        )
        backend = Backend(traits=replace(lazy, half_experts=True))
        with suppress(*seam.MISFITS):
            seam.install_ops(module, backend, attend, reads_weights=False)
            model = tree_model(module, backend)
            if kv_bits:
                model.quantize_caches()
            model.footprint(1, 1)
            return Estimate(weights, dtype, model)
        plain = StockModel(build(checkpoint), "it takes no trees")
        plain.footprint(1, 1)  # so that a config that its code cannot run is refused here
        return Estimate(weights, dtype, plain)
