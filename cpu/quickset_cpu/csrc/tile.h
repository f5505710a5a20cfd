// The register tile behind every matrix product, in matmul and in attention.
//
// Lanes run over the outputs, never over the dimension that is summed. So each output is one
// running sum, taken strictly in order, whatever the tile's height or the vector's width.
#pragma once

#include "simd.h"

namespace quickset {

constexpr int kLine = 64;                             // bytes
constexpr int kPanel = 2 * kLanes;                    // outputs per tile
constexpr int kTileRows = kRegisters == 32 ? 12 : 6;  // leaves registers for the operands

#define QUICKSET_UNROLL _Pragma("GCC unroll 16")

QUICKSET_INLINE Vec accumulate(Vec sum, Vec a, Vec b) {
#ifdef QUICKSET_AVX2
  // A full tile needs all 16 registers. Left to itself, GCC moves sums around and spills some.
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#else
  return fma(a, b, sum);
#endif
}

// With bf16 on both sides, one instruction takes the pair of inputs in each word.
#ifdef QUICKSET_BF16_DOT
constexpr bool kHasPairs = true;

QUICKSET_INLINE Vec accumulate_pairs(Vec sum, Vec a, Vec b) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
#else
constexpr bool kHasPairs = false;

Vec accumulate_pairs(Vec sum, Vec a, Vec b);
#endif

template <int Rows>
struct Tile {
  Vec left[Rows], right[Rows];

  QUICKSET_INLINE Tile(const float* sums, size_t stride) {
    QUICKSET_UNROLL for (int r = 0; r < Rows; ++r) {
      left[r] = load(sums + r * stride);
      right[r] = load(sums + r * stride + kLanes);
    }
  }

  QUICKSET_INLINE void save(float* sums, size_t stride) const {
    QUICKSET_UNROLL for (int r = 0; r < Rows; ++r) {
      store(sums + r * stride, left[r]);
      store(sums + r * stride + kLanes, right[r]);
    }
  }

  // Row r gains x[r * stride] times the panel's weights.
  QUICKSET_INLINE void add(const float* x, size_t stride, Vec w_left, Vec w_right) {
    QUICKSET_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec factor = splat(x[r * stride]);
      left[r] = accumulate(left[r], factor, w_left);
      right[r] = accumulate(right[r], factor, w_right);
    }
  }
};

// Fetches operands ahead of their use. Each tile of rows takes its part of the next block, so that
// memory stays busy during all of the arithmetic.
struct Prefetcher {
  const char* next;
  int share;  // in 1/64ths

  template <int Bytes>
  QUICKSET_INLINE void advance() {
    for (int line = 0; line < Bytes; line += kLine) __builtin_prefetch(next + line, 0, 2);
    next += Bytes * share / 64;
  }
};

// Calls body with `rows` as a compile-time constant.
template <int Rows = 1, class Body>
QUICKSET_INLINE void with_height(int rows, Body&& body) {
  if (rows == Rows) return body(std::integral_constant<int, Rows>{});
  if constexpr (Rows < kTileRows) with_height<Rows + 1>(rows, body);
}

// Rows dealt evenly to the fewest tiles that hold them.
struct Tiling {
  int rows, count, least, taller;

  explicit Tiling(int rows)
      : rows(rows), count(ceil_div(rows, kTileRows)), least(rows / count), taller(rows % count) {}
  int first(int tile) const { return tile * least + std::min(tile, taller); }
  int height(int tile) const { return least + (tile < taller); }
};

}  // namespace quickset
