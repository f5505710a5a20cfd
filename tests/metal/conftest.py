"""These tests run Metal source: on the GPU if there is one, and else through the shim."""

import os
from dataclasses import replace

import mlx.core as mx
import pytest
from shim import Shim

from quickset_engine import loaded
from quickset_engine.backends import trials, variants
from quickset_engine.backends.metal import metal_backend

os.environ.setdefault("MLX_ENABLE_TF32", "0")  # or the references are not exact on every GPU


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
        shim.reversed = False
        mx.disable_compile()  # on the CPU it takes seconds


def simulated_metal():
    """MLX has no 16-bit experts on a CPU, even when it poses as a GPU."""
    backend = metal_backend()
    return replace(backend, traits=replace(backend.traits, half_experts=mx.metal.is_available()))


@pytest.fixture
def as_on_a_mac(monkeypatch):
    """An engine takes the Metal ops. Every kernel wins its race, and 8 keys are a long context."""
    load_backend = loaded.load_backend
    monkeypatch.setattr(
        loaded,
        "load_backend",
        lambda *args: simulated_metal() if args[0] == "auto" else load_backend(*args),
    )
    monkeypatch.setattr(trials, "race", lambda *_: trials.Timing(1.0, 2.0))
    monkeypatch.setattr(variants, "KEYS", (8,))
