// The matmul steps for MLX's affine weights, w = scale * q + bias, by integer dot products.
//
// Each group of a row of x is rounded to integers n, with x = unit * n. The group then adds
//
//   unit * (scale * sum(q * n) + bias * sum(n))
//
// Beside 4-bit weights n has 8 bits. Beside 8-bit weights it has 16, as 8 would lose more than the
// weights do. A row is rounded on its own, so its result still depends on no other.
#include "multiply.h"

namespace quickset {
namespace {

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

// The products are spelled in assembly, as in tile.h: with intrinsics, GCC spills a full tile.
#if defined(QUICKSET_AVX512) && defined(__AVX512VNNI__)
#define QUICKSET_VNNI
#endif

// Each 32-bit lane multiplies the bytes of w, below 16, by the signed bytes of x.
struct Nibbles {
  using Rounded = int8_t;
  using Narrow = int8_t __attribute__((vector_size(kLanes)));
  static constexpr int kBits = 4, kLargest = 127;
  static constexpr uint32_t kMask = 0x0f0f0f0f;
#ifdef QUICKSET_VNNI
  static constexpr int kCentre = 0;

  static QUICKSET_INLINE Ints add(Ints sum, Words w, Ints x) {
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
  }
  static QUICKSET_INLINE Ints total(Ints sum) { return sum; }
#else
  // A lane keeps two 16-bit sums. They may wrap on the way, but they start at -8 * sum(n), so they
  // end at sum((q - 8) * n), which fits for groups of up to 64.
  static constexpr int kCentre = 8;

  static QUICKSET_INLINE Ints add(Ints sum, Words w, Ints x) {
#if defined(QUICKSET_AVX512) || defined(QUICKSET_AVX2)
    Ints products;
    asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
                 : "+v"(sum), "=&v"(products)
                 : "v"(w), "v"(x));
    return sum;
#else
    const Shorts low = Shorts(UnsignedShorts(x) << 8) >> 8, high = Shorts(x) >> 8;
    const Shorts products = (Shorts(w) & 0xff) * low + (Shorts(w) >> 8) * high;
    return Ints(UnsignedShorts(sum) + UnsignedShorts(products));
#endif
  }
  static QUICKSET_INLINE Ints total(Ints sum) {
    return (Ints(Words(sum) << 16) >> 16) + (sum >> 16);
  }
#endif
};

// Each 32-bit lane multiplies the halves of w, below 256, by the signed halves of x.
struct Bytes {
  using Rounded = int16_t;
  using Narrow = int16_t __attribute__((vector_size(2 * kLanes)));
  static constexpr int kBits = 8, kLargest = 32767, kCentre = 0;
  static constexpr uint32_t kMask = 0x00ff00ff;

  static QUICKSET_INLINE Ints add(Ints sum, Words w, Ints x) {
#if defined(QUICKSET_VNNI)
    asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
#elif defined(QUICKSET_AVX512) || defined(QUICKSET_AVX2)
    Ints products;
    asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
                 : "+v"(sum), "=&v"(products)
                 : "v"(w), "v"(x));
    return sum;
#else
    return sum + Ints(w & 0xffff) * (Ints(Words(x) << 16) >> 16) + Ints(w >> 16) * (x >> 16);
#endif
  }
  static QUICKSET_INLINE Ints total(Ints sum) { return sum; }
};

template <class Dot>
struct Quantised {
  // The words of x for one group: these three, and then the rounded inputs.
  enum { kUnit, kSum, kStart, kInputs };
  static int words(Packed w) { return kInputs + w.group * sizeof(typename Dot::Rounded) / 4; }

  static void stage(Packed w, Buffer x, size_t start, float* to) {
    with_type(x.dtype, [&]<class T>(T) {
      for (int i = 0; i < w.inputs; i += w.group, to += words(w))
        round_group(x.as<T>() + start + i, w.group, to);
    });
  }

  template <class T>
  static QUICKSET_INLINE void round_group(const T* x, int size, float* to) {
    Vec peaks{}, sums{};
    for (int i = 0; i < size; i += kLanes) peaks = max(peaks, Vec(Words(load(x + i)) & 0x7fffffff));
    const float peak = lane_max(peaks), factor = peak > 1e-30f ? Dot::kLargest / peak : 0;
    auto* rounded = reinterpret_cast<typename Dot::Rounded*>(to + kInputs);
    for (int i = 0; i < size; i += kLanes) {
      const Vec n = load(x + i) * factor + 0x1.8p23f - 0x1.8p23f;  // rounds to the nearest
      const auto narrow =
          __builtin_convertvector(__builtin_convertvector(n, Ints), typename Dot::Narrow);
      std::memcpy(rounded + i, &narrow, sizeof narrow);
      sums += n;
    }
    to[kUnit] = peak / Dot::kLargest;
    to[kSum] = lane_sum(sums);
    if constexpr (Dot::kCentre != 0) {
      const int low = lane_sum((lane_numbers() & 2) == 0 ? sums : Vec{}), high = to[kSum] - low;
      const int16_t halves[] = {int16_t(-Dot::kCentre * low), int16_t(-Dot::kCentre * high)};
      std::memcpy(to + kStart, halves, sizeof halves);
    }
  }

  template <int Rows>
  static QUICKSET_INLINE void add(Ints (&dots)[Rows][2], const float* x, const char* w, int shift) {
    const Words left = read<Words>(w) >> shift & Dot::kMask;
    const Words right = read<Words>(w + sizeof(Words)) >> shift & Dot::kMask;
    QUICKSET_UNROLL for (int r = 0; r < Rows; ++r) {
      const Ints inputs = Ints{} + read<int32_t>(x + r);
      dots[r][0] = Dot::add(dots[r][0], left, inputs);
      dots[r][1] = Dot::add(dots[r][1], right, inputs);
    }
  }

  template <int Rows>
  __attribute__((noinline)) static void run(Packed w, Block b) {
    constexpr int kWordBytes = 4 * kPanel;
    const int header_bytes = 2 * kPanel * size_of(w.buffer.dtype);
    const int count = w.group * Dot::kBits / 32;
    for (int s = 0; s < b.steps; ++s) {
      const float* group = b.x;
      const char* header = b.weights;
      Ints dots[Rows][2];
      QUICKSET_UNROLL for (int r = 0; r < Rows; ++r) {
        const int32_t start = Dot::kCentre ? read<int32_t>(group + kStart * Rows + r) : 0;
        dots[r][0] = dots[r][1] = Ints{} + start;
      }
      b.x += kInputs * Rows, b.weights += header_bytes;
      b.ahead.advance<kWordBytes>();
      for (int word = 0; word < count; ++word) {
        b.ahead.advance<kWordBytes>();
        add<Rows>(dots, b.x, b.weights, 0);
        add<Rows>(dots, b.x + Rows, b.weights, Dot::kBits);
        b.x += 2 * Rows, b.weights += kWordBytes;
      }

      QUICKSET_UNROLL for (int side = 0; side < 2; ++side) {
        const Vec scale = load(header, w.buffer.dtype, side * kLanes);
        Vec bias = load(header, w.buffer.dtype, kPanel + side * kLanes);
        if constexpr (Dot::kCentre != 0) bias = fma(scale, splat(Dot::kCentre), bias);
        QUICKSET_UNROLL for (int r = 0; r < Rows; ++r) {
          const Vec dot = __builtin_convertvector(Dot::total(dots[r][side]), Vec);
          const Vec whole = fma(scale, dot, bias * group[kSum * Rows + r]);
          float* sums = b.sums + r * kPanel + side * kLanes;
          store(sums, fma(splat(group[kUnit * Rows + r]), whole, load(sums)));
        }
      }
    }
  }
};

}  // namespace

void multiply_quantised(Buffer x, int rows, std::span<const Projection> projections) {
  if (projections[0].weight.bits == 4) return multiply<Quantised<Nibbles>>(x, rows, projections);
  multiply<Quantised<Bytes>>(x, rows, projections);
}

}  // namespace quickset
