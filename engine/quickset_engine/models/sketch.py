"""A model's sizes, from its config. MLX is lazy, so it can be built whole and never evaluated."""

from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
from mlx.utils import tree_reduce
from mlx_lm import utils

from ..backends import Backend, Traits
from . import metadata, seam, smolvlm
from .checkpoint import GROUP_SIZE, Checkpoint
from .interface import Model
from .passes import attend
from .stock_model import StockModel
from .tree_model import TreeModel

DTYPES = {"float32": mx.float32, "float16": mx.float16}
MODES = {"mxfp4": (32, 4, "mxfp4"), "modelopt": (16, 4, "nvfp4"), "mxfp8": (32, 8, "mxfp8")}


@dataclass(frozen=True)
class Shape:
    """What the memory of a pass goes by."""

    context: int
    vocab: int
    layers: int
    width: int
    inner: int  # of all the MLPs or experts that a row meets in one layer
    heads: int
    kv_heads: int
    head_dim: int
    has_softcap: bool
    itemsize: int

    @classmethod
    def of(cls, checkpoint: Checkpoint, dtype: mx.Dtype) -> "Shape":
        def number(*keys: str) -> int:
            return metadata.number(checkpoint.text_config, *keys)

        width = number("hidden_size", "n_embd", "d_model", "dim") or 4096
        heads = number("num_attention_heads", "n_head", "n_heads") or 32
        experts = number("num_experts_per_tok", "top_k_experts") or 1
        inner = number("moe_intermediate_size", "intermediate_size") or 4 * width
        return cls(
            checkpoint.context,
            checkpoint.vocab,
            number("num_hidden_layers", "n_layer", "n_layers", "num_layers") or 32,
            width,
            experts * (inner + (width if experts > 1 else 0)),
            heads,
            number("num_key_value_heads") or heads,
            number("head_dim") or width // heads,
            bool(checkpoint.text_config.get("attn_logit_softcapping")),
            dtype.size,
        )


@dataclass(frozen=True)
class Sketch:
    weights: int
    dtype: mx.Dtype
    model: Model  # for its footprint; it must never be evaluated


def weight_bytes(module: seam.Module) -> int:
    return int(tree_reduce(lambda total, array: total + array.nbytes, module.parameters(), 0))


def sketch(checkpoint: Checkpoint, traits: Traits, kv_bits: int | None = None) -> Sketch:
    """A vision tower, or anything else that mlx-lm leaves on disk, does not count."""
    with checkpoint.reading("config.json"):
        module = _unevaluated(checkpoint)
        weights, dtype = weight_bytes(module), _dtype(module)
        lazy = replace(traits, packs_weights=False, fused_layers=False, eval_after=())
        backend = Backend(traits=replace(lazy, half_experts=True))
        with suppress(Exception):
            seam.install_ops(module, backend, attend, reads_weights=False)
            model = TreeModel(module, backend)
            if kv_bits:
                model.quantize_caches()
            model.footprint(1, 1)
            return Sketch(weights, dtype, model)
        return Sketch(weights, dtype, StockModel(_unevaluated(checkpoint), "it takes no trees"))


def _unevaluated(checkpoint: Checkpoint) -> seam.Module:
    with suppress(Exception):  # weights that are here already say more, by their headers
        return checkpoint.lazy_model()
    return _from_config(checkpoint)


def _dtype(module: seam.Module) -> mx.Dtype:
    """Of the activations: that of the embedding, or of its scales."""
    tables = [m for m in module.modules() if isinstance(m, seam.EMBEDDINGS)]
    return tables[0](mx.array([0])).dtype if tables else mx.bfloat16


def _from_config(checkpoint: Checkpoint) -> seam.Module:
    config = checkpoint.config | metadata.rope_settings(checkpoint.config)
    stated = checkpoint.text_config | config
    model_class, args_class = smolvlm.classes(config)
    module = model_class(args_class.from_dict(config))
    module.set_dtype(DTYPES.get(stated.get("dtype") or stated.get("torch_dtype", ""), mx.bfloat16))
    module.eval()
    if not checkpoint.bits:
        return module
    stored = stated.get("quantization") or stated.get("quantization_config") or {}
    own = stored.get("group_size", GROUP_SIZE), checkpoint.bits, stored.get("mode", "affine")
    group, bits, mode = MODES.get(stored.get("quant_method", ""), own)
    usual = getattr(module, "quant_predicate", None) or (lambda *_: True)

    def packing(path: str, layer: seam.Module) -> Any:
        is_left = stored.get("quant_method") == "mxfp4" and not isinstance(layer, seam.EXPERTS)
        return stored.get(path, not is_left and usual(path, layer))

    with redirect_stdout(None):
        utils.quantize_model(module, {}, group, bits, mode, quant_predicate=packing)
    return module
