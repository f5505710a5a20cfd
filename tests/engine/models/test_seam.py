"""A change in mlx-lm must not take Quickset's ops out of a family, or make it wrong, unnoticed."""

import copy
import itertools

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models import qwen3_5

import tiny
from quickset_engine.backends import checks
from quickset_engine.checkpoints import open_checkpoint
from quickset_engine.models import load_model, seam
from quickset_engine.models.attention import attend
from quickset_engine.models.build import lazy_module

ALL = {"matrix", "rope", "rms_norm", "swiglu", "scaled_dot_product_attention"}
WITHOUT = {"nemotron_h": {"rope"}}
WITHOUT |= {family: {"swiglu"} for family in ("gemma3_text", "gpt_oss")}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_ops_that_are_swapped_in(checkpoint, best_backend, family):
    swapped = seam.install_ops(
        lazy_module(open_checkpoint(checkpoint(family))), best_backend, attend
    )
    unpacked = set() if best_backend.traits.packs_weights else {"matrix"}
    assert swapped == ALL - WITHOUT.get(family, set()) - unpacked


def test_no_model_gets_the_ops_of_another(checkpoint, best_backend):
    folder = open_checkpoint(checkpoint("qwen3_moe"))
    seam.install_ops(lazy_module(folder), best_backend, attend)
    assert all(type(m) is seam.stock_class(m) for m in lazy_module(folder).modules())


@pytest.mark.cpu_kernels
@pytest.mark.parametrize(
    ("mode", "group", "bits"),
    [("affine", 32, 3), ("affine", 32, None), ("mxfp4", 32, 4), ("nvfp4", 16, 4), ("mxfp8", 32, 8)],
)
def test_every_format_runs_on_the_kernels(checkpoint, best_backend, mode, group, bits):
    """Without `bits`, each matrix has another width."""
    widths = itertools.cycle([bits] if bits else [2, 3, 4, 5, 6, 8])

    def packing(_, layer):
        settings = {"group_size": group, "bits": next(widths), "mode": mode}
        return hasattr(layer, "to_quantized") and settings

    stock = lazy_module(open_checkpoint(checkpoint("qwen3_moe")))
    nn.quantize(stock, class_predicate=packing)
    ours, tokens = copy.deepcopy(stock), mx.array([[5, 9, 200]])
    assert seam.unpacked_layers(ours)
    seam.install_ops(ours, best_backend, attend)
    assert not seam.unpacked_layers(ours)
    checks.compare(ours(tokens), stock(tokens), 0.06)


@pytest.mark.cpu_kernels
def test_layers_without_a_kernel_are_named(checkpoint, make_engine, caplog):
    assert make_engine(checkpoint("qwen3_5")).info.slow_layers == {}
    slow = make_engine(checkpoint("deepseek_v3")).info.slow_layers
    assert slow == {"MoEGate": "model.layers.*.mlp.gate"}
    assert "MoEGate layers have no kernel" in caplog.text


def test_a_mixer_that_upstream_changes_fails_the_audit(checkpoint, best_backend, monkeypatch):
    stock = qwen3_5.GatedDeltaNet.__call__
    monkeypatch.setattr(qwen3_5.GatedDeltaNet, "__call__", lambda *a, **k: 2 * stock(*a, **k))
    model = load_model(open_checkpoint(checkpoint("qwen3_5")), best_backend)
    assert "off plain decoding's" in model.no_trees
