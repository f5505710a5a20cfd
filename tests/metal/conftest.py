"""These tests run Metal source: on the GPU if there is one, and else through the shim."""

import os
from dataclasses import replace

import mlx.core as mx
import pytest
from shim import Shim

from quickset_engine.backends import autotune
from quickset_engine.backends import metal as metal_ops
from quickset_engine.backends.metal import sampling_variants, variants
from quickset_engine.loading import loaded
from quickset_metal import launch

os.environ.setdefault("MLX_ENABLE_TF32", "0")  # or the references are not exact on every GPU

TRIALS = {}
stock_attention = mx.fast.scaled_dot_product_attention


@pytest.fixture(scope="session")
def shim(request, tmp_path_factory):
    if mx.metal.is_available():
        return None
    cache = getattr(request.config, "cache", None)
    return Shim(cache.mkdir("shim") if cache else tmp_path_factory.mktemp("shim"))


@pytest.fixture(autouse=True)
def metal(shim, monkeypatch):
    if shim:
        monkeypatch.setattr(mx.fast, "metal_kernel", shim.metal_kernel)
        monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attention_as_on_a_gpu)
        shim.reversed = False
        mx.disable_compile()  # on the CPU it takes seconds


def attention_as_on_a_gpu(q, k, v, force_fused=False, **options):
    """A CPU has no fused kernel to force. This refuses what MLX's Metal build says it refuses."""
    if force_fused:
        assert q.shape[-1] == v.shape[-1] in (64, 72, 80, 96, 128, 192, 256)
        assert 8 < q.shape[2] <= k.shape[2]
    return stock_attention(q, k, v, **options)


def simulated_metal(home=None):
    """MLX has no 16-bit experts on a CPU, even when it poses as a GPU."""
    backend = metal_ops.metal_backend(home)
    return replace(backend, traits=replace(backend.traits, half_experts=mx.metal.is_available()))


def kernel_wins(*_):
    return autotune.Timing(1.0, 2.0)


def remembered_trial(op, variant, kernel, reference, raced):
    key = variant, launch.SOURCES, autotune.race, repr(raced)
    if key not in TRIALS:
        TRIALS[key] = autotune.tune(op, variant, kernel, reference, raced)
    return TRIALS[key]


@pytest.fixture
def as_on_a_mac(monkeypatch):
    """An engine takes the Metal ops. Every kernel wins its race, and 8 keys are a long context."""
    load_backend = loaded.load_backend
    monkeypatch.setattr(
        loaded,
        "load_backend",
        lambda *args: simulated_metal() if args[0] == "auto" else load_backend(*args),
    )
    monkeypatch.setattr(autotune, "race", kernel_wins)
    monkeypatch.setattr(metal_ops, "tune", remembered_trial)
    monkeypatch.setattr(variants, "KEYS", (8,))
    monkeypatch.setattr(sampling_variants, "VOCAB", 300)
