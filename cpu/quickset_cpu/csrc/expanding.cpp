// Turns a block of a compact format into one that matmul multiplies. No value changes.
#include "packed.h"

namespace quickset {
namespace {

constexpr uint32_t kEveryByte = 0x01010101;

// The next four inputs of half a panel, one in each byte.
template <int Bits>
QUICKSET_INLINE Words piece(const char* words, int index) {
  const Place place(4 * index, Bits, 8);
  const int own = std::min(Bits, 8 - place.shift);
  const uint32_t all = ((1 << Bits) - 1) * kEveryByte, low = ((1 << own) - 1) * kEveryByte;
  words += place.word * kWordBytes;
  const Words start = read<Words>(words) >> place.shift & low;
  return own == Bits ? start : start | read<Words>(words + kWordBytes) << own & (all - low);
}

// Calls `change` on each piece of so many inputs, and stores what it returns.
template <int Bits, int Inputs, class Change>
QUICKSET_INLINE void spread(const char*& from, char*& to, Prefetcher& ahead, Change change) {
  constexpr int kBytes = kPanel * Inputs * Bits / 8;
  ahead.advance<kBytes>();
  QUICKSET_UNROLL for (int i = 0; i < Inputs / 2; ++i) {
    const Words bytes = change(piece<Bits>(from + i % 2 * sizeof(Words), i / 2));
    std::memcpy(to + i * sizeof bytes, &bytes, sizeof bytes);
  }
  from += kBytes, to += kPanel * Inputs;
}

template <int Bits>
void expand_affine(Packed w, Steps steps, char* to, Prefetcher ahead) {
  const int header = Geometry(w).header_bytes;
  for (int s = 0; s < steps.count; ++s) {
    for (int i = 0; i < header; i += kWordBytes, steps.data += kWordBytes, to += kWordBytes)
      ahead.advance<kWordBytes>(), std::memcpy(to, steps.data, kWordBytes);
    for (int i = 0; i < w.group; i += 32)
      spread<Bits, 32>(steps.data, to, ahead, [](Words bytes) { return bytes; });
  }
}

// Of the low byte of each word.
QUICKSET_INLINE Vec from_e4m3(Words codes) {
  const Ints size = Ints(codes & 0x7f);
  const Vec subnormal = __builtin_convertvector(size, Vec) * 0x1p-9f;
  return Vec(Words(size < 8 ? subnormal : Vec((size << 20) + (120 << 23))) | codes >> 7 << 31);
}

QUICKSET_INLINE Vec read_scales(Format format, const char* from) {
  const Words codes = widen_bytes(from);
  return format == Format::nvfp4 ? from_e4m3(codes) : Vec(codes << 23);
}

// A 4-bit float is half of a whole number from -12 to 12. Moved up by 12, it is an affine weight.
void expand_fp4(Packed w, Steps steps, char* to, Prefetcher ahead) {
  static constexpr uint8_t kMoved[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  for (int s = 0; s < steps.count; ++s) {
    ahead.advance<kPanel>();
    for (int i = 0; i < kPanel; i += kLanes) {
      const Vec scales = read_scales(w.format, steps.data + i);
      store(reinterpret_cast<float*>(to) + i, scales * 0.5f);
      store(reinterpret_cast<float*>(to) + kPanel + i, scales * -6.0f);
    }
    steps.data += kPanel, to += 2 * kWordBytes;
    for (int i = 0; i < w.group; i += 16)
      spread<4, 16>(steps.data, to, ahead, [](Words codes) { return look_up(kMoved, codes); });
  }
}

// An 8-bit float times a power of two is a bf16.
void expand_fp8(Packed w, Steps steps, char* to, Prefetcher ahead) {
  Words* out = reinterpret_cast<Words*>(to);
  for (int s = 0; s < steps.count; ++s) {
    ahead.advance<kPanel>();
    const Vec scales[] = {read_scales(w.format, steps.data),
                          read_scales(w.format, steps.data + kLanes)};
    steps.data += kPanel;
    for (int word = 0; word < w.group / 4; ++word, steps.data += kWordBytes) {
      ahead.advance<kWordBytes>();
      QUICKSET_UNROLL for (int i = 0; i < 4; ++i) {
        const Words codes = read<Words>(steps.data + i % 2 * sizeof(Words)) >> i / 2 * 8;
        const Vec scale = scales[i % 2];
        *out++ = Words(from_e4m3(codes) * scale) >> 16 |
                 Words(from_e4m3(codes >> 16) * scale) & 0xffff0000;
      }
    }
  }
}

}  // namespace

void expand(Packed w, Steps steps, char* to, Prefetcher ahead) {
  if (w.format == Format::narrowed) return expand_narrowed(w, steps, to, ahead);
  if (w.format == Format::mxfp8) return expand_fp8(w, steps, to, ahead);
  if (w.format != Format::affine) return expand_fp4(w, steps, to, ahead);
  with_value<2, 3, 5, 6>(w.bits, [&](auto bits) { expand_affine<bits()>(w, steps, to, ahead); });
}

}  // namespace quickset
