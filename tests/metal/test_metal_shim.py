"""The shim itself: it gets mlx-lm's kernels right, and it catches the faults that it claims to."""

import re
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import gated_delta, ssm
from shim.lint import lint

from helpers import floats
from quickset_engine.backends.metal.variants import normal

F32 = mx.float32
shim_only = pytest.mark.skipif(mx.metal.is_available(), reason="a GPU does not report these")


@pytest.fixture
def stock_kernels(monkeypatch):
    """mlx-lm's kernels and launchers, unedited. It defines them only where it finds Metal."""
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    for module, name, make in [
        (gated_delta, "_gated_delta_kernel", gated_delta._make_gated_delta_kernel),
        (gated_delta, "_gated_delta_kernel_xtree", gated_delta._make_gated_delta_kernel_xtree),
        (gated_delta, "_gated_delta_kernel_packed", gated_delta._make_gated_delta_packed_kernel),
        (ssm, "_ssm_kernel", ssm.make_ssm_kernel),
    ]:
        monkeypatch.setattr(module, name, make())


def test_mlx_lms_gated_delta_kernels_match_its_ops_and_each_other(stock_kernels):
    q, k = (normal(F32, 1, 5, 2, 128, seed=seed) / 11 for seed in (1, 2))
    g, beta = (mx.sigmoid(normal(F32, 1, 5, 4, seed=seed) + 2) for seed in (1, 2))
    args = q, k, normal(F32, 1, 5, 4, 16), g, beta, normal(F32, 1, 4, 16, 128)
    for exact, packed, explicit, generic in zip(
        gated_delta.gated_delta_ops(*args),
        gated_delta.gated_delta_kernel(*args),
        gated_delta.gated_delta_kernel_xtree(*args),
        gated_delta.gated_delta_kernel_unpacked(*args),
        strict=True,
    ):
        np.testing.assert_allclose(floats(generic), floats(exact), atol=5e-6)
        np.testing.assert_allclose(floats(packed), floats(exact), atol=5e-6)
        np.testing.assert_array_equal(floats(packed), floats(explicit))  # as mlx-lm promises


def test_mlx_lms_mamba_kernel_matches_its_ops(stock_kernels):
    a_log, skip, dt_bias = (normal(F32, 4, seed=seed) for seed in (1, 2, 3))
    b, c = (normal(F32, 1, 1, 2, 64, seed=seed) for seed in (1, 2))
    x, dt, state = normal(F32, 1, 1, 4, 16), normal(F32, 1, 1, 4), normal(F32, 1, 4, 16, 64)
    args = x, a_log, b, c, skip, dt, dt_bias, state, (0.001, 100.0)
    for ours, exact in zip(ssm.ssm_update_kernel(*args), ssm.ssm_attn(*args), strict=True):
        np.testing.assert_allclose(floats(ours), floats(exact), atol=1e-4)


@shim_only
def test_the_shim_spreads_a_matrix_over_the_lanes_as_mlx_does():
    header = Path(mx.__file__).parent / "include/mlx/backend/metal/kernels/steel/gemm/mma.h"
    formulas = re.findall(r"const short ((?:qid|fm|fn) = .*);", header.read_text())[:3]
    body = "".join(f"const int {formula};" for formula in formulas)
    y = run(f"const int simd_lane_id = i % 32; {body} y[i] = kHolder[fm][fn / 2];")
    assert y.tolist() == 2 * list(range(32))


def run(body):
    """Two SIMD-groups, with x[i] = i."""
    source = f"const int i = int(thread_position_in_grid.x);\n{body}"
    (y,) = mx.fast.metal_kernel("probe", ["x"], ["y"], source)(
        inputs=[mx.arange(64.0)],
        output_shapes=[(64,)],
        output_dtypes=[F32],
        grid=(64, 1, 1),
        threadgroup=(64, 1, 1),
    )
    return floats(y)


BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
MIRROR = "threadgroup float seen[64]; seen[i] = x[i]; {} y[i] = seen[63 - i];"


def test_a_barrier_waits_for_the_whole_threadgroup():
    assert run(MIRROR.format(BARRIER)).tolist() == list(range(63, -1, -1))


@shim_only
@pytest.mark.parametrize("reverse", [False, True])
def test_a_missing_barrier_shows_in_either_order(shim, reverse):
    shim.reversed = reverse
    assert np.isnan(run(MIRROR.format(""))).tolist() == [not reverse] * 32 + [reverse] * 32


@shim_only
@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("y[i] = x[i + 1];", "out of range"),
        ("y[i] = (*reinterpret_cast<const device float4*>(x + 1))[0];", "misaligned"),
        ("if (i > 0) y[i] = simd_sum(x[i]);", "not all lanes"),
        (f"if (i < 32) {BARRIER}", "not all threads"),
        ("threadgroup float seen[8193];", "over 32 KB"),
        ("bfloat16_t b = x[i];", "error: conversion"),
        ("y[i] = max(x[i], 0);", "error: no matching"),
        ("const constant float* p = x;", "error: conversion"),
        ("float seen[i + 1];", "variable length array"),
        ("double d = x[i];", "Metal would refuse a type"),
    ],
)
def test_faults_that_a_gpu_hides_or_metal_refuses_are_errors(body, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        run(body)


@pytest.mark.parametrize(
    ("source", "finding"),
    [
        ("void f() { long long n; }", "a type"),
        ("void f() { std::swap(a, b); }", "library"),
        ("void f() { goto end; }", "feature"),
        ("template <typename U> requires Small<U> void f() {}", "newer"),
        ("void f() { auto g = [&](int i) { return i; }; }", "lambda"),
        ("void f() { static int calls = 0; }", "static"),
        ("void f() { float half = 0.5f; }", "reserved"),
        ("[[kernel]] void f() { threadgroup float seen[2] = {0}; }", "initialised"),
        ("void f() { threadgroup float seen[2]; }", "outside the kernel"),
        ("void f(const float* x) {}", "no address space"),
        ("void f() { a = reinterpret_cast<float2&>(b); }", "no address space"),
        ("const int width = 4;", "global"),
        ("int f(int n) { return f(n - 1); }", "recursion"),
        ("// \N{MULTIPLICATION SIGN}", "ASCII"),
        ("[[buffer(0)]]" * 32, "buffers"),
    ],
)
def test_the_lint_finds(source, finding):
    (found,) = lint(source)
    assert finding in found
