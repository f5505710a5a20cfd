"""The matmuls of Arm's instruction sets, cross-compiled and emulated."""

import io
import subprocess
from itertools import product
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from helpers import floats
from programs import find
from quickset_cpu import build
from quickset_engine.backends.checks import QUANTISATIONS

pytestmark = pytest.mark.cpu_kernels
ARCHES = {"sdot": "armv8.2-a+dotprod", "i8mm": "armv8.6-a"}
FORMATS = {"affine": 2, "mxfp4": 4, "nvfp4": 5, "mxfp8": 6}  # as kernels.h numbers them
SHARED = "matmul_float", "packing", "expanding", "narrowing", "threads"
OUTPUTS, INPUTS, ROWS = 21, 2304, (1, 2, 5, 12, 23)


def compiled(folder, arch, *sources):
    compiler = [find("aarch64-linux-gnu-g++"), f"-march={arch}", f"-I{build.SOURCES}"]
    flags = [*build.COMMON_FLAGS, *build.KERNEL_FLAGS, "-O1"]
    subprocess.run([*compiler, *flags, "-c", *sources], cwd=folder, check=True)
    return [folder / f"{source.stem}.o" for source in sources]


@pytest.fixture(scope="module")
def shared_objects(tmp_path_factory):
    sources = [build.SOURCES / f"{name}.cpp" for name in SHARED]
    main = Path(__file__).with_name("standalone.cpp")
    return compiled(tmp_path_factory.mktemp("arm"), ARCHES["sdot"], main, *sources)


def sized(array):
    data = b"" if array is None else bytes(array.view(mx.uint8))
    return np.int32(len(data)).tobytes() + data


def cases(weight):
    """Each format's numbers, its arrays, and the weights that they stand for."""
    yield (0, 16, 2), (weight, None, None), floats(weight)
    for group, bits, mode in [*QUANTISATIONS, (64, 8, "affine")]:
        if group <= 64:
            words, scales, *biases = mx.quantize(weight, group, bits, mode)
            wide = [part.astype(mx.float32) for part in (scales, *biases)] if biases else [scales]
            whole = mx.dequantize(words, *wide, group_size=group, bits=bits, mode=mode)
            yield (FORMATS[mode], bits, group), (words, scales, *(biases or [None])), floats(whole)


@pytest.mark.parametrize("name", ARCHES)
def test_every_format_is_right_and_ignores_the_row_count(name, shared_objects, tmp_path):
    sources = [build.SOURCES / f"{source}.cpp" for source in ("matmul", "matmul_quantised")]
    objects, program = compiled(tmp_path, ARCHES[name], *sources), tmp_path / "matmul"
    linker = [find("aarch64-linux-gnu-g++"), "-static", "-pthread", "-o", program]
    subprocess.run([*linker, *shared_objects, *objects], check=True)

    rng = np.random.default_rng(0)
    weight = mx.array(rng.standard_normal((OUTPUTS, INPUTS), np.float32)).astype(mx.bfloat16)
    x, formats = mx.array(rng.standard_normal((ROWS[-1], INPUTS), np.float32)), [*cases(weight)]
    request = b"".join(
        np.int32([*numbers, OUTPUTS, INPUTS, rows]).tobytes()
        + b"".join(map(sized, (*arrays, x[-rows:])))
        for (numbers, arrays, _), rows in product(formats, ROWS)
    )
    emulator = [find("qemu-aarch64"), "-cpu", "max", program]
    reply = io.BytesIO(subprocess.check_output(emulator, input=request))
    assert reply.readline().decode().strip() == name

    def read(*shape):
        return np.frombuffer(reply.read(4 * np.prod(shape)), np.float32).reshape(shape)

    for (_, bits, _), _, whole in formats:
        products = []
        for rows in ROWS:
            products.append(read(rows, OUTPUTS))
            np.testing.assert_allclose(read(OUTPUTS, INPUTS), whole, atol=1e-6)
        exact = floats(x) @ whole.T
        assert (products[-1] - exact).std() < (4e-5 if bits >= 8 else 8e-3) * exact.std()
        for some in products:
            np.testing.assert_array_equal(some, products[-1][-len(some) :])
