"""Loads a model's weights into the fastest form that is right for it."""

import gc
from collections.abc import Callable
from contextlib import suppress

import mlx.core as mx

from .. import progress
from ..backends import Backend
from ..checkpoints import Checkpoint, GgufCheckpoint
from ..errors import one_line
from ..tree import Tree
from . import audit, seam
from .attention import attend
from .build import lazy_module
from .gguf_module import gguf_module
from .interface import Model, Segment
from .long_rope import tree_model
from .seam import MISFITS
from .stock_model import StockModel
from .tree_model import TreeModel


def load_model(
    checkpoint: Checkpoint,
    backend: Backend,
    build: Callable[[Checkpoint], seam.Module] = lazy_module,
    has_passed: bool = False,
) -> Model:
    """Load it to take trees if it can, else to decode plainly on our ops, else on MLX's.

    `has_passed` spares the audit of weights that have passed it with this very engine.
    """
    with checkpoint.reading("weights"), progress.loading(checkpoint.name, checkpoint.weight_bytes):
        if isinstance(checkpoint, GgufCheckpoint):
            module = gguf_module(checkpoint)
        else:
            module = build(checkpoint)
        seam.install_ops(module, backend, attend)
        if has_passed:
            _try_out(model := tree_model(module, backend), audit.TREE)
            return model
        try:
            return checked(tree_model(module, backend), checkpoint)
        except MISFITS as error:
            reason = one_line(error)
        with suppress(*MISFITS):
            return _plain(module, reason)
        del module  # so that the weights are not in memory twice
        gc.collect()
        return _plain(build(checkpoint), reason)


def checked(model: TreeModel, checkpoint: Checkpoint) -> TreeModel:
    """Return the model, or raise `NotImplementedError` unless its trees match stock decoding.

    A model whose recordings are to blame goes on without them.
    """
    if model.replayer:
        with suppress(NotImplementedError):
            return _audited(model, checkpoint)
        model.replayer.is_on = False
    return _audited(model, checkpoint)


def _audited(model: TreeModel, checkpoint: Checkpoint) -> TreeModel:
    try:
        dtype = _try_out(model, audit.TREE, audit.TREE)
    except NotImplementedError:
        raise
    except MISFITS as error:
        raise NotImplementedError(f"its layers cannot take a tree ({one_line(error)})") from error
    # Every family is audited, since the mixers repeat arithmetic that mlx-lm may change.
    plain = StockModel(model.module, "")
    audit.require_agreement(model, plain, audit.tolerance(dtype, checkpoint.bits))
    return model


def _plain(module: seam.Module, no_trees: str) -> StockModel:
    model = StockModel(module, no_trees)
    _try_out(model, Tree.chain(audit.PROMPT), Tree.chain([0]))
    return model


def _try_out(model: Model, *trees: Tree) -> mx.Dtype:
    """Run a few passes, so that each kernel meets this model's shapes before a request does."""
    cache = model.new_cache()
    for tree in trees:
        (logits,) = model.forward([Segment(cache, tree, len(tree))])
        mx.eval(logits)
        cache.commit(range(len(tree)) if tree.is_chain else [0])
    cache.flush()
    return logits.dtype
