"""The audit at load refuses trees that are only a little off, and takes those that round."""

import mlx.core as mx
import pytest

from quickset_engine.checkpoints import open_checkpoint
from quickset_engine.models import load_model
from quickset_engine.models.tree_model import TreeModel


@pytest.fixture
def takes_trees(checkpoint, best_backend, monkeypatch):
    forward = TreeModel.forward

    def load(dtype, error, only_trees):
        """Whether trees are used if their logits are off by this share of their spread."""

        def skewed(model, segments):
            (logits,) = forward(model, segments)
            if not logits.size or (only_trees and segments[0].tree.is_chain):
                return [logits]
            signs = 1 - 2 * (mx.arange(logits.shape[1]) % 2)
            spread = logits.astype(mx.float32).std(axis=-1, keepdims=True)
            return [(logits + error * spread * signs).astype(logits.dtype)]

        monkeypatch.setattr(TreeModel, "forward", skewed)
        return not load_model(open_checkpoint(checkpoint(dtype=dtype)), best_backend).no_trees

    return load


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 0.002), ("bfloat16", 0.1)])
def test_the_limit_for_trees_that_differ_from_their_own_rows(takes_trees, dtype, limit):
    assert takes_trees(dtype, 0.8 * limit, only_trees=True)
    assert not takes_trees(dtype, 1.1 * limit, only_trees=True)


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 0.006), ("bfloat16", 0.3)])
def test_the_limit_for_a_model_that_agrees_with_itself(takes_trees, dtype, limit):
    assert takes_trees(dtype, 0.9 * limit, only_trees=False)
    assert not takes_trees(dtype, 1.1 * limit, only_trees=False)
