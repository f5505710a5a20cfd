// The matmul steps for affine weights, w = scale * q + bias, by integer dot products.
//
// Each group of a row of x is rounded to integers n, with x = unit * n. The group then adds
//
//   unit * (scale * sum(q * n) + bias * sum(n))
//
// A row is rounded on its own, so its result still depends on no other.
#include "dots.h"
#include "multiply.h"

namespace quickset {
namespace {

template <class Kind>
struct Quantised {
  using Rounded = typename Kind::Rounded;
  // The words of x for one group: these three, and then the rounded inputs.
  enum { kUnit, kSum, kStart, kInputs };
  static int words(Packed w) { return kInputs + Kind::kDigits * w.group * sizeof(Rounded) / 4; }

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
    const float peak = lane_max(peaks), factor = peak > 1e-30f ? Kind::kLargest / peak : 0;
    auto* rounded = reinterpret_cast<Rounded*>(to + kInputs);
    for (int i = 0; i < size; i += kLanes) {
      const Vec n = load(x + i) * factor + 0x1.8p23f - 0x1.8p23f;  // rounds to the nearest
      const Words whole = Words(__builtin_convertvector(n, Ints));
      if constexpr (Kind::kDigits == 2) store_narrow(rounded + i, (whole + 128) >> 8);
      store_narrow(rounded + (Kind::kDigits - 1) * size + i, whole);
      sums += n;
    }
    to[kUnit] = peak / Kind::kLargest;
    to[kSum] = lane_sum(sums);
    if constexpr (Kind::kWraps) {
      const int low = lane_sum((lane_numbers() & 2) == 0 ? sums : Vec{}), high = to[kSum] - low;
      const int16_t halves[] = {int16_t(-Kind::kCentre * low), int16_t(-Kind::kCentre * high)};
      std::memcpy(to + kStart, halves, sizeof halves);
    }
  }

  template <int Rows>
  __attribute__((noinline)) static void run(Packed w, Block b) {
    constexpr int kStride = Kind::kWords * kWordBytes;
    const int header_bytes = 2 * kPanel * size_of(w.buffer.dtype);
    const int count = kPanel * w.group * w.bits / 8 / kStride;
    for (int s = 0; s < b.steps; ++s) {
      const float* group = b.x;
      const char* header = b.weights;
      Dots<Kind, Rows> dots;
      QUICKSET_UNROLL for (int r = 0; r < Rows; ++r) {
        const int32_t start = Kind::kWraps ? read<int32_t>(group + kStart * Rows + r) : 0;
        dots.sums[r][0] = dots.sums[r][1] = Ints{} + start;
      }
      b.x += kInputs * Rows, b.weights += header_bytes + count * kStride;
      b.ahead.advance<kWordBytes>();
      QUICKSET_UNROLL for (int digit = 0; digit < Kind::kDigits; ++digit) {
        QUICKSET_UNROLL for (int i = 0; i < 2 * Rows; ++i) dots.sums[i / 2][i % 2] <<= 8 * digit;
        const char* words = header + header_bytes;
        for (int i = 0; i < count; ++i) {
          if (digit == 0) b.ahead.advance<kStride>();
          dots.add(b.x, words);
          b.x += 2 * Rows, words += kStride;
        }
      }

      QUICKSET_UNROLL for (int side = 0; side < 2; ++side) {
        const Vec scale = load(header, w.buffer.dtype, side * kLanes);
        Vec bias = load(header, w.buffer.dtype, kPanel + side * kLanes);
        if constexpr (Kind::kCentre != 0) bias = fma(scale, splat(Kind::kCentre), bias);
        QUICKSET_UNROLL for (int r = 0; r < Rows; ++r) {
          const Vec whole = fma(scale, dots.total(r, side), bias * group[kSum * Rows + r]);
          float* sums = b.sums + r * kPanel + side * kLanes;
          store(sums, fma(splat(group[kUnit * Rows + r]), whole, load(sums)));
        }
      }
    }
  }
};

}  // namespace

void multiply_quantised(const Product& product) {
  const Packed w = expanded(product.projections[0].weight);
  if (w.format == Format::bytes) return multiply<Quantised<SmallBytes>>(product);
  if (w.bits == 4) return multiply<Quantised<Nibbles>>(product);
  multiply<Quantised<Bytes>>(product);
}

}  // namespace quickset
