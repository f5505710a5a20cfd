"""A change in mlx-lm must not take Quickset's ops out of a family, or make it wrong, unnoticed."""

import pytest
from mlx_lm.models import qwen3_5

import tiny
from quickset_engine.models import Checkpoint, load_model, seam
from quickset_engine.models.dense_block import DenseBlock
from quickset_engine.models.passes import attend

ALL = {"matrix", "rope", "rms_norm", "swiglu", "scaled_dot_product_attention"}
WITHOUT = {"nemotron_h": {"rope"}}
WITHOUT |= {family: {"swiglu"} for family in ("gemma3_text", "gpt_oss")}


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
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_dense_layers_are_fused(checkpoint, best_backend, monkeypatch, family):
    fused, call = set(), DenseBlock.__call__
    monkeypatch.setattr(DenseBlock, "__call__", lambda b, *a, **k: fused.add(b) or call(b, *a, **k))
    model = load_model(Checkpoint(checkpoint(family)), best_backend)
    assert len(fused) == model.num_layers


def test_a_mixer_that_upstream_changes_fails_the_audit(checkpoint, best_backend, monkeypatch):
    stock = qwen3_5.GatedDeltaNet.__call__
    monkeypatch.setattr(qwen3_5.GatedDeltaNet, "__call__", lambda *a, **k: 2 * stock(*a, **k))
    model = load_model(Checkpoint(checkpoint("qwen3_5")), best_backend)
    assert "off plain decoding's" in model.no_trees
