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
  static int part_words(Packed w) {
    return kInputs + Kind::kDigits * w.group / w.parts * sizeof(Rounded) / 4;
  }
  static int words(Packed w) { return w.parts * part_words(w); }

  static void stage(Packed w, Buffer x, size_t start, float* to) {
    with_type(x.dtype, [&]<class T>(T) {
      const int size = w.group / w.parts, stride = part_words(w);
      for (int i = 0; i < w.inputs; i += size, to += stride)
        round_group(x.as<T>() + start + i, size, to);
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
  static QUICKSET_INLINE void run(Packed w, Block b) {
    w.parts > 1 ? run<Rows, true>(w, b) : run<Rows, false>(w, b);
  }

  template <int Rows, bool HasParts>
  __attribute__((noinline)) static void run(Packed w, Block b) {
    constexpr int kStride = Kind::kWords * kWordBytes;
    const Dtype dtype = HasParts ? Dtype::f16 : w.buffer.dtype;
    const int parts = HasParts ? w.parts : 1, header_bytes = kPanel * Geometry::scale_bytes(w);
    const int count = kPanel * w.group * w.bits / 8 / kStride / parts;
    for (int s = 0; s < b.steps; ++s) {
      const char *header = b.weights, *factors = header + 2 * kPanel * size_of(dtype);
      b.weights += header_bytes;
      b.ahead.advance<kWordBytes>();
      for (int part = 0; part < parts; ++part, factors += 2 * kPanel) {
        const float* group = b.x;
        Dots<Kind, Rows> dots;
        QUICKSET_UNROLL for (int r = 0; r < Rows; ++r) {
          const int32_t start = Kind::kWraps ? read<int32_t>(group + kStart * Rows + r) : 0;
          dots.sums[r][0] = dots.sums[r][1] = Ints{} + start;
        }
        b.x += kInputs * Rows;
        if (HasParts) b.ahead.advance<2 * kPanel>();
        QUICKSET_UNROLL for (int digit = 0; digit < Kind::kDigits; ++digit) {
          QUICKSET_UNROLL for (int i = 0; i < 2 * Rows; ++i) dots.sums[i / 2][i % 2] <<= 8 * digit;
          for (int i = 0; i < count; ++i, b.x += 2 * Rows) {
            if (digit == 0) b.ahead.advance<kStride>();
            dots.add(b.x, b.weights + i * kStride);
          }
        }
        b.weights += count * kStride;

        QUICKSET_UNROLL for (int side = 0; side < 2; ++side) {
          Vec scale = load(header, dtype, side * kLanes);
          Vec bias = load(header, dtype, kPanel + side * kLanes);
          if constexpr (HasParts) {
            const int8_t* own = reinterpret_cast<const int8_t*>(factors) + side * kLanes;
            scale *= load(own), bias *= load(own + kPanel);
          }
          if constexpr (Kind::kCentre != 0) bias = fma(scale, splat(Kind::kCentre), bias);
          QUICKSET_UNROLL for (int r = 0; r < Rows; ++r) {
            const Vec whole = fma(scale, dots.total(r, side), bias * group[kSum * Rows + r]);
            float* sums = b.sums + r * kPanel + side * kLanes;
            store(sums, fma(splat(group[kUnit * Rows + r]), whole, load(sums)));
          }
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
