"""MLX's own few-row quantised matmul on the shim, read from the headers that its wheel installs."""

import ctypes
import re
from pathlib import Path

import mlx.core as mx

HEADER = Path(mx.__file__).parent / "include/mlx/backend/metal/kernels/quantized.h"
LEAST, MOST = 4, 16  # rows that MLX gives to this kernel
GROUPS, OUTPUTS = 2, 8  # SIMD-groups and outputs of a threadgroup

# The little of Metal's and MLX's libraries that the kernel uses, and that msl.h lacks.
GLUE = """
#include "msl.h"
#define STEEL_PRAGMA_UNROLL
struct short2 { short x, y; };
struct uint2 { uint x, y; };
struct uint4 { uint x, y, z, w; };
struct half2 {
  float16_t x, y;
  half2() = default;
  half2(float both) : x(both), y(both) {}
  half2 operator-(half2 b) const { half2 d; d.x = x - b.x, d.y = y - b.y; return d; }
};
struct Frag {
  struct frag_type {
    float at[2];
    frag_type(float x = 0, float y = 0) : at{x, y} {}
    float& operator[](int i) { return at[i]; }
  };
  static short2 get_coord(uint lane) {
    int place = 0;
    while (kHolder[place / 4][place % 4] != lane) place++;
    return {short(place % 4 * 2), short(place / 4)};
  }
  static void mma(frag_type& d, frag_type a, frag_type b, frag_type c) {
    simdgroup_float8x8 out;
    simdgroup_multiply_accumulate(out, {{a[0], a[1]}}, {{b[0], b[1]}}, {{c[0], c[1]}});
    d = {out.mine[0], out.mine[1]};
  }
};
"""
ENTRY = """
extern "C" const char* run(const shim::Buffer* buffers, const uint3* sizes, bool reversed) {
  auto kernel = [](const shim::Buffer* b, const shim::Thread& t) {
    const int* n = (const int*)b[4].data;
    const auto own = n[2] > 8 ? affine_qmv_mma<float, 64, 4, GROUPS, OUTPUTS, 2>
                              : affine_qmv_mma<float, 64, 4, GROUPS, OUTPUTS, 1>;
    own((uint32_t*)b[0].data, (float*)b[1].data, (float*)b[2].data, (float*)b[3].data,
        (float*)b[5].data, n[0], n[1], n[2], t.threadgroup_position_in_grid,
        t.simdgroup_index_in_threadgroup, t.thread_index_in_simdgroup);
  };
  return shim::dispatch(kernel, buffers, sizes[0], sizes[1], reversed);
}
"""


def quantized_matmul_as_on_a_gpu(shim):
    """Return a matmul for float32 and 4 bits, whose order of summing goes by the rows."""
    source = re.search(
        r"(?s)template <[^>]*>\s*\S+ void affine_qmv_mma\(.*?\n}", HEADER.read_text()
    )[0]
    for pattern, replacement in [
        (r"\[\[\w+\]\]|using Frag = [^;]*;", ""),
        (r"threadgroup (float Ps)", r"static \1"),
        (r"\b(device|constant|threadgroup) ", ""),
        (r"(\d\.\d)h", r"\1f"),
    ]:
        source = re.sub(pattern, replacement, source)
    sizes = f"constexpr int GROUPS = {GROUPS}, OUTPUTS = {OUTPUTS};"
    run = ctypes.CDLL(shim._compile(GLUE + source + sizes + ENTRY, shim._runtime)).run
    run.restype = ctypes.c_char_p
    stock = mx.quantized_matmul

    def matmul(x, w, scales, biases, **options):
        rows, (outputs, inputs) = x.size // x.shape[-1], (len(w), x.shape[-1])
        if rows > MOST:
            return x @ mx.dequantize(w, scales, biases, bits=options["bits"]).T
        if rows < LEAST or inputs % 128 or outputs % OUTPUTS or options["bits"] != 4:
            return stock(x, w, scales, biases, **options)
        arrays = w, scales, biases, x, mx.array([inputs, outputs, rows])
        grid = (32 * outputs // OUTPUTS, GROUPS, 1), (32, GROUPS, 1)
        return shim._run(run, arrays, [(*x.shape[:-1], outputs)], [x.dtype], *grid)[0]

    return matmul
