"""Loads a model in the fastest form that is right for it."""

import gc
import re

import mlx.core as mx

from .. import progress
from ..backends import Backend
from ..errors import one_line
from ..tree import Tree
from . import audit, seam
from .checkpoint import Checkpoint
from .interface import Model, Segment
from .passes import attend
from .stock_model import StockModel
from .tree_model import TreeModel

# How MLX words a failure of the machine, which says nothing about the model.
FAULT = re.compile(r"alloc|out of memory|insufficient memory|resource limit|\[read\]", re.I)


def load_model(checkpoint: Checkpoint, backend: Backend) -> Model:
    """With trees if it can, else plain on Quickset's ops, else plain and untouched."""
    with checkpoint.reading("weights"), progress.loading(checkpoint.name, checkpoint.weight_bytes):
        module = checkpoint.lazy_model()
        seam.install_ops(module, backend, attend)
        try:
            return _with_trees(module, backend, checkpoint)
        except Exception as error:
            reason = _limit(error)
        try:
            return _plain(module, reason)
        except Exception as error:
            _limit(error)
        del module  # so that the weights are not in memory twice
        gc.collect()
        return _plain(checkpoint.lazy_model(), reason)


def _limit(error: Exception) -> str:
    """What the model cannot do. A fault is raised again: a slower form would only hide it."""
    is_mlx_fault = type(error) is RuntimeError and FAULT.search(str(error))
    if is_mlx_fault or isinstance(error, MemoryError | OSError):
        raise error
    return one_line(error)


def _plain(module: seam.Module, no_trees: str) -> StockModel:
    model = StockModel(module, no_trees)
    _try_out(model, Tree.chain(audit.PROMPT), Tree.chain([0]))
    return model


def _with_trees(module: seam.Module, backend: Backend, checkpoint: Checkpoint) -> TreeModel:
    check_trees(model := TreeModel(module, backend), checkpoint)
    return model


def check_trees(model: TreeModel, checkpoint: Checkpoint) -> None:
    """Raises `NotImplementedError`, with the cause, unless trees agree with stock decoding."""
    try:
        dtype = _try_out(model, audit.TREE, audit.TREE)
    except NotImplementedError:
        raise
    except Exception as error:
        cause = _limit(error)
        raise NotImplementedError(f"its layers cannot take a tree ({cause})") from error
    # Every family, tested or not: the mixers repeat arithmetic that mlx-lm may change.
    plain = StockModel(model.module, "")
    audit.require_agreement(model, plain, audit.tolerance(dtype, checkpoint.bits))


def _try_out(model: Model, *trees: Tree) -> mx.Dtype:
    """A few passes, so that every kernel meets this model's shapes before any request does."""
    cache = model.new_cache()
    for tree in trees:
        (logits,) = model.forward([Segment(cache, tree, len(tree))])
        mx.eval(logits)
        cache.commit(range(len(tree)) if tree.is_chain else [0])
    cache.flush()
    return logits.dtype
