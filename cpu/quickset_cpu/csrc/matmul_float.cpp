// The matmul steps for bf16, f16 and f32 weights.
#include "multiply.h"

namespace quickset {
namespace {

template <class W>
struct Widened {
  static int words(Packed) { return 2; }

  static void stage(Packed w, Buffer x, size_t start, float* to) {
    to[(w.inputs - 1) | 1] = 0;
    read_floats(x, start, w.inputs, to);
  }

  template <int Rows>
  __attribute__((noinline)) static void run(Packed, Block b) {
    Tile<Rows> tile(b.sums, kPanel);
    const W* w = reinterpret_cast<const W*>(b.weights);
    for (int s = 0; s < b.steps; ++s, b.x += 2 * Rows, w += 2 * kPanel) {
      b.ahead.advance<2 * kPanel * sizeof(W)>();
      if constexpr (std::is_same_v<W, bf16>) {
        tile.add(b.x, 1, Vec(read<Words>(w) << 16), Vec(read<Words>(w + kPanel) << 16));
        asm volatile("" : "+r"(w));  // load them again: holding them would spill a sum on AVX2
        tile.add(b.x + Rows, 1, Vec(read<Words>(w) & 0xffff0000),
                 Vec(read<Words>(w + kPanel) & 0xffff0000));
      } else {
        tile.add(b.x, 1, load(w), load(w + kLanes));
        tile.add(b.x + Rows, 1, load(w + kPanel), load(w + kPanel + kLanes));
      }
    }
    tile.save(b.sums, kPanel);
  }
};

// For bf16 on both sides, where nothing has to be widened.
struct Pairs {
  static int words(Packed) { return 1; }

  static void stage(Packed w, Buffer x, size_t start, float* to) {
    to[(w.inputs - 1) / 2] = 0;
    std::memcpy(to, x.as<bf16>() + start, w.inputs * sizeof(bf16));
  }

  template <int Rows>
  __attribute__((noinline)) static void run(Packed, Block b) {
    Tile<Rows> tile(b.sums, kPanel);
    for (int s = 0; s < b.steps; ++s, b.x += Rows, b.weights += kWordBytes) {
      b.ahead.advance<kWordBytes>();
      const Vec left = read<Vec>(b.weights), right = read<Vec>(b.weights + sizeof(Vec));
      QUICKSET_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec pair = Vec(Ints{} + read<int32_t>(b.x + r));
        tile.left[r] = accumulate_pairs(tile.left[r], left, pair);
        tile.right[r] = accumulate_pairs(tile.right[r], right, pair);
      }
    }
    tile.save(b.sums, kPanel);
  }
};

}  // namespace

void multiply_floats(const Product& product) {
  const Dtype dtype = product.projections[0].weight.buffer.dtype;
  if constexpr (kHasPairs)
    if (product.x.dtype == Dtype::bf16 && dtype == Dtype::bf16) return multiply<Pairs>(product);
  with_type(dtype, [&]<class W>(W) { multiply<Widened<W>>(product); });
}

}  // namespace quickset
