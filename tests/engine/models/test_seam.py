"""A change in mlx-lm must not take Quickset's ops out of a family, or make it wrong, unnoticed."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
from mlx_lm.models import qwen3_5

import tiny
from quickset_engine.models import Checkpoint, Segment, load_model, seam
from quickset_engine.models.passes import attend
from quickset_engine.tree import Tree

ALL = {"matrix", "rope", "rms_norm", "swiglu", "scaled_dot_product_attention"}
WITHOUT = {"nemotron_h": {"rope"}}
WITHOUT |= {family: {"swiglu"} for family in ("gemma3_text", "gpt_oss")}
DENSE = {family: {} for family in ("llama", "qwen2", "qwen3", "ministral3", "mimo", "seed_oss")}
DENSE |= {"smollm3": {"no_rope_layer_interval": 2}, "ernie4_5": {"use_bias": True}}
DENSE |= {"helium": {"attention_bias": False, "mlp_bias": False}}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_ops_that_are_swapped_in(checkpoint, best_backend, family):
    swapped = seam.install_ops(Checkpoint(checkpoint(family)).lazy_model(), best_backend, attend)
    unpacked = set() if best_backend.traits.packs_weights else {"matrix"}
    assert swapped == ALL - WITHOUT.get(family, set()) - unpacked


def test_no_model_gets_the_ops_of_another(checkpoint, best_backend):
    folder = Checkpoint(checkpoint("qwen3_moe"))
    seam.install_ops(folder.lazy_model(), best_backend, attend)
    assert all(type(m) is seam.stock_class(m) for m in folder.lazy_model().modules())


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("family", DENSE)
def test_dense_layers_are_fused(checkpoint, best_backend, family):
    """The audit at load compares them with the stock layers."""
    feed_forward = Mock(side_effect=best_backend.feed_forward)
    backend = replace(best_backend, feed_forward=feed_forward)
    model = load_model(Checkpoint(checkpoint(family, **DENSE[family])), backend)
    assert not model.no_trees
    feed_forward.reset_mock()
    model.forward([Segment(model.new_cache(), Tree.chain([0]), 1)])
    assert feed_forward.call_count == model.num_layers


def test_a_mixer_that_upstream_changes_fails_the_audit(checkpoint, best_backend, monkeypatch):
    stock = qwen3_5.GatedDeltaNet.__call__
    monkeypatch.setattr(qwen3_5.GatedDeltaNet, "__call__", lambda *a, **k: 2 * stock(*a, **k))
    model = load_model(Checkpoint(checkpoint("qwen3_5")), best_backend)
    assert "off plain decoding's" in model.no_trees
