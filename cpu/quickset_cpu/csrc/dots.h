// Integer dot products between quantised weights and rounded inputs, on each instruction set.
//
// A kind of weight supplies:
//   Rounded, kLargest     the type of a rounded input, and its bound
//   kDigits               into how many of those an input is split, the most significant first
//   kWords                of weights that make two pieces
//   piece(w, i, side)     one of those two, for half of a panel
//   add(sum, piece, x)    each 32-bit lane gains the dot product of its inputs
//   total(sum)            what the sums come to, with kCentre taken from every weight
//
// On x86 the products are spelled in assembly, as in tile.h: with intrinsics, GCC spills a full
// tile.
#pragma once

#include "packed.h"

namespace quickset {

struct Usual {
  using Rounded = int8_t;
  static constexpr int kLargest = 127, kDigits = 1, kCentre = 0;
  static constexpr bool kWraps = false;

  static QUICKSET_INLINE Words words(const char* w, int index) {
    return read<Words>(w + index * sizeof(Words));
  }
  static QUICKSET_INLINE Ints total(Ints sum) { return sum; }
};

// Bytes below 128 times signed bytes, as sums of two in 16 bits.
QUICKSET_INLINE Words pair_sums(Words w, Ints x) {
#if defined(QUICKSET_X86)
  Words sums;
  asm volatile("vpmaddubsw %2, %1, %0" : "=v"(sums) : "v"(w), "v"(x));
  return sums;
#else
  const Shorts low = Shorts(UnsignedShorts(x) << 8) >> 8, high = Shorts(x) >> 8;
  return Words((Shorts(w) & 0xff) * low + (Shorts(w) >> 8) * high);
#endif
}

QUICKSET_INLINE Ints dot_shorts(Ints sum, Words w, Ints x) {
#if defined(QUICKSET_VNNI)
  asm volatile(QUICKSET_VNNI "vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
  return sum;
#elif defined(QUICKSET_X86)
  Ints products;
  asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
               : "+v"(sum), "=&v"(products)
               : "v"(w), "v"(x));
  return sum;
#else
  return sum + (Ints(w << 16) >> 16) * (Ints(Words(x) << 16) >> 16) + (Ints(w) >> 16) * (x >> 16);
#endif
}

QUICKSET_INLINE Ints dot_bytes(Ints sum, Words w, Ints x) {
#if defined(QUICKSET_VNNI)
  asm volatile(QUICKSET_VNNI "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
  return sum;
#elif defined(QUICKSET_SDOT)
  return vdotq_s32(sum, int8x16_t(w), int8x16_t(x));
#elif defined(QUICKSET_X86)
  static const Ints kOnes = Ints{} + 0x10001;
  Ints products;
  asm volatile("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
               : "+v"(sum), "=&v"(products)
               : "v"(w), "v"(x), "m"(kOnes));
  return sum;
#else
  return dot_shorts(sum, pair_sums(w, x), Ints{} + 0x10001);
#endif
}

// Weights of up to 6 bits, which `expand` has given a byte each.
struct SmallBytes : Usual {
  static constexpr int kWords = 2;

  static QUICKSET_INLINE Words piece(const char* w, int i, int side) {
    return words(w, 2 * i + side);
  }
  static QUICKSET_INLINE Ints add(Ints sum, Words w, Ints x) { return dot_bytes(sum, w, x); }
};

struct Nibbles : SmallBytes {
  static constexpr int kWords = 1;

  static QUICKSET_INLINE Words piece(const char* w, int i, int side) {
    return words(w, side) >> 4 * i & 0x0f0f0f0f;
  }
#if !defined(QUICKSET_VNNI) && !defined(QUICKSET_SDOT)
  // A lane keeps two 16-bit sums. They may wrap on the way, but they start at -8 * sum(n), so they
  // end at sum((q - 8) * n), which fits for groups of up to 64.
  static constexpr int kCentre = 8;
  static constexpr bool kWraps = true;

  static QUICKSET_INLINE Ints add(Ints sum, Words w, Ints x) {
#if defined(QUICKSET_X86)
    asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(pair_sums(w, x)));
    return sum;
#else
    return Ints(UnsignedShorts(sum) + UnsignedShorts(pair_sums(w, x)));
#endif
  }
  static QUICKSET_INLINE Ints total(Ints sum) {
#if defined(QUICKSET_AVX512)
    return Ints(_mm512_madd_epi16(__m512i(sum), _mm512_set1_epi16(1)));
#elif defined(QUICKSET_AVX2)
    return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1)));
#else
    return (Ints(Words(sum) << 16) >> 16) + (sum >> 16);
#endif
  }
#endif
};

// 8-bit weights meet 16-bit inputs, as 8 bits would lose more than the weights do.
#ifdef QUICKSET_SDOT
struct Bytes : SmallBytes {
  static constexpr int kDigits = 2, kLargest = 127 * 256 + 127, kCentre = 128;

  static QUICKSET_INLINE Words piece(const char* w, int i, int side) {
    return SmallBytes::piece(w, i, side) ^ 0x80808080;
  }
};
#else
struct Bytes : Usual {
  using Rounded = int16_t;
  static constexpr int kWords = 1, kLargest = 32767;

  static QUICKSET_INLINE Words piece(const char* w, int i, int side) {
    return i ? Words(UnsignedShorts(words(w, side)) >> 8) : words(w, side) & 0x00ff00ff;
  }
  static QUICKSET_INLINE Ints add(Ints sum, Words w, Ints x) { return dot_shorts(sum, w, x); }
};
#endif

// The sums of a tile of rows over one group.
template <class Kind, int Rows>
struct Dots {
#ifdef QUICKSET_I8MM
  // Arm's matrix product takes two rows and two outputs. So for a pair of rows, sums[r] has both
  // rows' first two outputs, and sums[r + 1] their last two.
  static constexpr int kPaired = Rows / 2 * 2;
#else
  static constexpr int kPaired = 0;
#endif
  Ints sums[Rows][2];

  // Two pieces of weights, and for each a word of every row.
  QUICKSET_INLINE void add(const float* x, const char* w) {
    QUICKSET_UNROLL for (int i = 0; i < 2; ++i) {
      const Words left = Kind::piece(w, i, 0), right = Kind::piece(w, i, 1);
      QUICKSET_UNROLL for (int r = kPaired; r < Rows; ++r) {
        const Ints inputs = Ints{} + read<int32_t>(x + i * Rows + r);
        sums[r][0] = Kind::add(sums[r][0], left, inputs);
        sums[r][1] = Kind::add(sums[r][1], right, inputs);
      }
    }
#ifdef QUICKSET_I8MM
    QUICKSET_UNROLL for (int r = 0; r < kPaired; r += 2) {
      const int32x2x2_t rows = vzip_s32(read<int32x2_t>(x + r), read<int32x2_t>(x + Rows + r));
      const auto inputs = int8x16_t(vcombine_s32(rows.val[0], rows.val[1]));
      QUICKSET_UNROLL for (int side = 0; side < 2; ++side) {
        const uint32x4x2_t outputs = vzipq_u32(Kind::piece(w, 0, side), Kind::piece(w, 1, side));
        QUICKSET_UNROLL for (int i = 0; i < 2; ++i) sums[r + i][side] =
            vmmlaq_s32(sums[r + i][side], inputs, int8x16_t(outputs.val[i]));
      }
    }
#endif
  }

  QUICKSET_INLINE Vec total(int r, int side) const {
    Ints sum = Kind::total(sums[r][side]);
#ifdef QUICKSET_I8MM
    if (r < kPaired) {
      const auto first = int64x2_t(sums[r & ~1][side]), last = int64x2_t(sums[r | 1][side]);
      sum = Ints(r % 2 ? vzip2q_s64(first, last) : vzip1q_s64(first, last));
    }
#endif
    return __builtin_convertvector(sum, Vec);
  }
};

}  // namespace quickset
