"""Loads a model in the fastest form that is right for it."""

import mlx.core as mx

from ..backends import Ops
from ..errors import one_line
from ..tree import Tree
from . import audit, seam
from .checkpoint import Checkpoint
from .interface import Model, Segment
from .passes import attend
from .stock_model import StockModel
from .tree_model import TreeModel

# The test suite holds these to stock decoding, row by row. Others are compared at load.
FAMILIES = {"llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma3", "gemma3_text", "gpt_oss"}
FAMILIES |= {"qwen3_5", "qwen3_5_moe", "qwen3_next", "nemotron_h"}


def load_model(checkpoint: Checkpoint, ops: Ops) -> Model:
    """With trees if it can, else plain on Quickset's ops, else plain and untouched."""
    with checkpoint.reading("weights"):
        module = checkpoint.lazy_model()
        seam.install_ops(module, ops, attend)
        try:
            return _with_trees(module, ops, checkpoint)
        except Exception as error:
            reason = one_line(error)
        try:
            _try_out(model := StockModel(module, reason))
        except Exception:
            del module, model
            _try_out(model := StockModel(checkpoint.lazy_model(), reason))
        return model


def _with_trees(module: seam.Module, ops: Ops, checkpoint: Checkpoint) -> TreeModel:
    model = TreeModel(module, ops)
    try:
        dtype = _try_out(model, audit.TREE)
    except Exception as error:
        cause = one_line(error)
        raise NotImplementedError(f"its layers need consecutive positions ({cause})") from error
    if checkpoint.config["model_type"] not in FAMILIES:
        distance = audit.tree_error(model, StockModel(module, ""))
        if not distance < audit.tolerance(dtype, checkpoint.bits):
            raise NotImplementedError(f"a tree's logits are {distance:.0%} off plain decoding's")
    return model


def _try_out(model: Model, tree: Tree | None = None) -> mx.Dtype:
    """Two passes, so that every kernel meets this model's shapes before any request does."""
    cache, tree = model.new_cache(), tree or Tree.chain([0])
    for _ in range(2):
        (logits,) = model.forward([Segment(cache, tree, len(tree))])
        mx.eval(logits)
        cache.commit([0])
    cache.flush()
    return logits.dtype
