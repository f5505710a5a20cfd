"""Each instruction set that this machine can run, against the reference ops."""

import copy
import platform
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from helpers import floats, random_tree
from quickset_cpu import CpuKernels, build
from quickset_engine import LoadError
from quickset_engine.backends import AttentionMetadata, Backend, Layout, checks, load_backend
from quickset_engine.backends.cpu import with_kernels
from quickset_engine.backends.ops import reference
from quickset_engine.tree import Tree

pytestmark = pytest.mark.cpu_kernels
DTYPES = [mx.bfloat16, mx.float16, mx.float32]
BITS = 2, 3, 4, 5, 6, 8
FORMATS = [(group, bits, "affine") for group in (32, 64, 128) for bits in BITS]
FORMATS += [(32, 4, "mxfp4"), (16, 4, "nvfp4"), (32, 8, "mxfp8")]


@pytest.fixture(scope="module", params=["native", "haswell", "x86-64"])
def kernels(request, home):
    arch = request.param
    if arch != "native" and platform.machine() != "x86_64":
        pytest.skip("not an x86 machine")
    if arch == "haswell" and "avx2" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("no AVX2")
    built = CpuKernels(home / "kernels", f"-march={arch}")
    assert built.name == {"haswell": "cpu-avx2", "x86-64": "cpu-portable"}.get(arch, built.name)
    backend = with_kernels(built.name, built.ops)
    assert not backend.fallbacks
    return backend


def normal(rng, dtype, *shape):
    return mx.array(rng.standard_normal(shape, np.float32)).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 7), (96, 1030), (250, 64)])
def test_matmul_is_right_and_ignores_the_row_count(kernels, dtype, outputs, inputs):
    rng = np.random.default_rng(0)
    weight, bias = normal(rng, dtype, outputs, inputs), normal(rng, dtype, outputs)
    x, matrix = normal(rng, dtype, 70, inputs), kernels.matrix(weight)
    whole = floats(matrix.apply(x, bias))
    exact = floats(x).astype(np.float64) @ floats(weight).T + floats(bias)
    np.testing.assert_allclose(whole, exact, rtol=mx.finfo(dtype).eps, atol=3e-4)
    for rows in range(1, 27):
        np.testing.assert_array_equal(floats(matrix.apply(x[-rows:], bias)), whole[-rows:])
    assert mx.array_equal(matrix.rows(mx.arange(outputs)), weight)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
def test_conversions_round_as_mlx_does(kernels, dtype):
    every = mx.arange(2**16).astype(mx.uint16).view(dtype)[:, None]
    for factor in 1.0, 1.1, 0.013:
        weight = mx.array([[factor]], dtype)
        expected = floats((every.astype(mx.float32) * weight.astype(mx.float32)).astype(dtype))
        actual = floats(kernels.matrix(weight).apply(every))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-35)


def test_narrowed_weights_lose_nothing(kernels):
    rng = np.random.default_rng(0)
    weight = np.array(normal(rng, mx.bfloat16, 3, 70, 2501).view(mx.uint16))
    odd = [0, 0x8000, 1, 0x807F, 0x0080, 0x7F7F, 0x7F80, 0xFF80, 0x4F00]
    weight.flat[rng.choice(weight.size, 900, replace=False)] = odd * 100
    weight[2, -1, -1] = weight[0, 0, 0] = 0
    before = mx.get_active_memory()
    matrix = kernels.matrix(mx.array(weight).view(mx.bfloat16).flatten(0, 1))
    mx.synchronize()
    assert mx.get_active_memory() - before < 0.83 * weight.nbytes  # padding included
    unpacked = matrix.rows(mx.arange(210)).view(mx.uint16)
    np.testing.assert_array_equal(np.array(unpacked), weight.reshape(210, -1))


def test_narrowing_changes_no_product(kernels):
    rng = np.random.default_rng(0)
    weight, x = normal(rng, mx.bfloat16, 2, 70, 2501), normal(rng, mx.bfloat16, 15, 2501)
    weight[1, 33, ::50] *= 1000
    too_many_outliers = mx.concatenate([weight[1], mx.zeros_like(weight[1])])
    expected = kernels.matrix(too_many_outliers).apply(x)[:, :70]
    assert mx.array_equal(kernels.matrix(weight[1]).apply(x), expected)
    chosen = kernels.matrix(weight).gather(x[:, None], mx.ones(15, mx.int32))
    assert mx.array_equal(chosen[:, 0], expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("group", "bits", "mode"), FORMATS)
def test_quantised_matmul_is_close_and_ignores_the_row_count(kernels, dtype, group, bits, mode):
    rng = np.random.default_rng(0)
    sizes = mx.array(np.geomspace(0.01, 1, 70, dtype=np.float32))[:, None].astype(dtype)
    words, *scales = mx.quantize(normal(rng, dtype, 70, 1152) * sizes, group, bits, mode)
    wide = [part.astype(mx.float32) for part in scales] if mode == "affine" else scales
    weight = mx.dequantize(words, *wide, group_size=group, bits=bits, mode=mode)
    matrix, x = kernels.matrix(words, tuple(scales), bits, mode), normal(rng, dtype, 40, 1152)
    x[3], x[4, :64] = 0, 0
    assert matrix.apply(x).dtype == dtype
    whole, exact = floats(matrix.apply(x)), floats(x) @ floats(weight).T
    rounding = mx.finfo(dtype).eps / 2 + (4e-5 if bits == 8 else 1e-2)
    assert ((whole - exact).std(axis=0) < rounding * exact.std(axis=0) * 1.5).all()
    assert (whole - exact).std() < (rounding if bits == 8 else rounding - 2e-3) * exact.std()
    for rows in range(1, 27):
        np.testing.assert_array_equal(floats(matrix.apply(x[-rows:])), whole[-rows:])
    unpacked = matrix.rows(mx.arange(70))
    assert mx.allclose(unpacked, weight.astype(unpacked.dtype), atol=1e-6)


@pytest.mark.parametrize("bits", BITS)
def test_the_largest_quantised_sums_do_not_overflow(kernels, bits):
    words = mx.array([[0] * 2 * bits, [2**32 - 1] * 2 * bits], mx.uint32)
    matrix = kernels.matrix(words, (mx.ones((2, 1)), mx.zeros((2, 1))), bits)
    largest = 64 * (2**bits - 1)
    result = floats(matrix.apply(mx.array([[1.0] * 64, [-1.0] * 64])))
    np.testing.assert_allclose(result, [[0, largest], [0, -largest]], atol=0.01)


@pytest.mark.parametrize("bits", [0, 3, 4, 8])
def test_experts_give_what_each_would_alone(kernels, bits):
    rng = np.random.default_rng(0)
    weights, x = normal(rng, mx.bfloat16, 5, 37, 128), normal(rng, mx.bfloat16, 9, 1, 1, 128)
    weights, *affine = mx.quantize(weights, 64, bits) if bits else [weights]
    chosen = rng.integers(5, size=(9, 3))
    out = kernels.matrix(weights, tuple(affine), bits).gather(x, mx.array(chosen))
    for (row, slot), expert in np.ndenumerate(chosen):
        alone = kernels.matrix(
            weights[expert.item()], tuple(a[expert.item()] for a in affine), bits
        )
        assert mx.array_equal(out[row, slot], alone.apply(x[row, 0]))


def test_strided_inputs_are_read_correctly(kernels):
    rng = np.random.default_rng(1)
    weight, x = normal(rng, mx.float32, 20, 40).T, normal(rng, mx.float32, 40, 6)
    for view in x[::2].T, x[20:].T[::-1], mx.broadcast_to(x[:20, 0], (3, 20)):
        checks.compare(kernels.matrix(weight).apply(view), view @ weight.T, 1e-5)


@pytest.mark.parametrize("seed", range(30))
def test_attention_is_right_and_depends_on_the_path_alone(kernels, seed):
    rng = np.random.default_rng(seed)
    dtype, dim = DTYPES[seed % 3], int(rng.choice([8, 20, 64, 128]))
    kv_heads, group, past = (int(rng.integers(*span)) for span in ((1, 4), (1, 5), (0, 150)))
    tree = random_tree(rng, int(rng.integers(1, 40)))
    window = [None, int(rng.integers(1, 60))][seed % 2]
    sinks = normal(rng, dtype, kv_heads * group) if seed % 5 == 0 else None
    queries = normal(rng, dtype, 1, kv_heads * group, len(tree), dim)
    keys, values = (normal(rng, dtype, 1, kv_heads, past + len(tree), dim) for _ in range(2))
    rest = dim**-0.5, window, sinks, 1.5 if seed % 5 == 1 else 0.0
    reach = (past + mx.array(tree.depths)) % window + 1 if seed % 4 == 3 else None

    meta = AttentionMetadata(Layout(tree), past, *rest, reach)
    out = kernels.attention(queries, keys, values, meta)
    expected = Backend.attention(queries, keys, values, meta)
    checks.compare(out, expected, checks.TOLERANCES[dtype])
    for row in range(len(tree)):
        slots = mx.array([*range(past), *(past + r for r in tree.path(row))])
        own = queries[:, :, row : row + 1], keys[:, :, slots], values[:, :, slots]
        own_reach = None if reach is None else reach[row : row + 1]
        lone = AttentionMetadata(Layout(Tree.chain([0])), slots.size - 1, *rest, own_reach)
        assert mx.array_equal(kernels.attention(*own, lone)[:, :, 0], out[:, :, row])


@pytest.mark.parametrize("window", [None, 3, 12, 99])
def test_two_way_attention(best_backend, window):
    rng, layout = np.random.default_rng(0), Layout(Tree.chain(range(5)), two_way=True)
    q, k, v = (normal(rng, mx.float32, 1, *shape, 16) for shape in [(4, 5), (2, 14), (2, 14)])
    meta = AttentionMetadata(layout, 9, 0.3, window, normal(rng, mx.float32, 4))
    checks.compare(best_backend.attention(q, k, v, meta), Backend.attention(q, k, v, meta), 1e-5)


def test_a_buffer_is_changed_in_place_unless_it_is_shared(kernels):
    def address(array):
        return np.asarray(array).ctypes.data

    buffer = mx.arange(24.0).reshape(1, 2, 6, 2) + 0
    before = np.array(buffer)
    moved = kernels.move_slots(copy.copy(buffer), 1, [0, 2, 4])
    np.testing.assert_array_equal(np.array(moved), before[:, :, [0, 1, 3, 5, 4, 5]])
    np.testing.assert_array_equal(np.array(buffer), before)
    mx.synchronize()
    where = address(moved)
    moved = kernels.move_slots(moved, 0, [1])
    assert address(moved) == where


def test_wrong_shapes_are_refused_before_a_kernel_runs(kernels):
    with pytest.raises(ValueError, match="does not fit"):
        kernels.matrix(mx.ones((4, 8))).apply(mx.ones((1, 9)))
    q = mx.ones((1, 1, 2, 8))
    with pytest.raises(ValueError, match="does not fit the cache"):
        kernels.attention(q, q, q, AttentionMetadata(Layout(Tree.chain([0, 1])), 1, 1.0))


def test_results_do_not_depend_on_the_thread_count(home, best_backend):
    program = f"""
import hashlib, pathlib, sys
import mlx.core as mx, numpy as np
from quickset_cpu import build
build.usable_cores = lambda: int(sys.argv[1])
native = build.load_extension(pathlib.Path({str(home / "kernels")!r}), "-march=native")
rng = np.random.default_rng(0)
w, q, k = (mx.array(rng.standard_normal(s)) for s in [(300, 64), (1, 6, 30, 64), (1, 1, 230, 64)])
out = native.attention(q, k, k, mx.arange(-1, 29) // 2, 200, 0.1, 0, None)
print(hashlib.sha256(np.array(native.matmul(native.pack(w, (), 0, ""), out))).hexdigest())
"""
    digests = {subprocess.check_output([sys.executable, "-c", program, n]) for n in ("1", "2", "7")}
    assert len(digests) == 1


def test_a_kernel_that_fails_its_check_falls_back_alone(best_backend, caplog):
    def crashes(*_):
        raise RuntimeError("no such instruction")

    offered = {"swiglu": lambda gate, x: gate * x, "rope": crashes, "top": best_backend.top}
    backend = with_kernels("test", offered)
    assert (backend.swiglu, backend.rope, backend.top) == (
        reference.swiglu,
        reference.rope,
        best_backend.top,
    )
    assert backend.fallbacks.keys() == {"swiglu", "rope"}
    assert "no such instruction" in caplog.text


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [
        ("no-such-compiler", "'no-such-compiler' was not found"),
        ("sh -c 'echo error: no such flag >&2; exit 1'", "error: no such flag"),
    ],
)
def test_a_failed_build_stops_with_its_cause_and_cure(tmp_path, monkeypatch, compiler, cause):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(LoadError, match=rf"{cause}.*install g\+\+.*--kernels reference"):
        load_backend("auto", tmp_path)
    assert load_backend("reference", tmp_path).name == "reference"


def test_a_home_that_cannot_hold_the_kernels_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(LoadError, match=r"Not a directory.*--home"):
        load_backend("auto", tmp_path / "file")


@pytest.mark.parametrize("kernel", ["matrix", "attention"])
def test_an_essential_kernel_that_fails_its_check_stops_the_start(home, monkeypatch, kernel):
    def check(name, *_):
        if name == kernel:
            raise checks.KernelMismatch("it differs")

    monkeypatch.setattr(checks, "check", check)
    with pytest.raises(LoadError, match=f"{kernel} kernel failed its check: it differs.*CXX"):
        load_backend("auto", home)


def test_built_kernels_need_no_compiler(home, best_backend, tmp_path, monkeypatch):
    (tmp_path / "kernels").symlink_to(home / "kernels")
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    backend = load_backend("auto", tmp_path)
    assert (backend.name, backend.fallbacks) == (best_backend.name, {})


def test_a_truncated_library_is_not_loaded(home, best_backend, tmp_path):
    whole = next((home / "kernels").glob("*.so"))
    (cut := tmp_path / "cut.so").write_bytes(whole.read_bytes()[:5000])
    assert build._is_intact(whole)
    assert not build._is_intact(cut)
