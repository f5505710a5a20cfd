// Packs GGUF's blocks of quantised weights. No value changes.
#include "packed.h"
#include "threads.h"

namespace quickset {
namespace {

// A block's weights, each as scale * factors[part][0] * code + bias * factors[part][1].
struct Decoded {
  float scale, bias;
  int8_t factors[16][2];
  uint8_t codes[256];
};

// The values of the IQ4 types' codes, plus 128.
constexpr uint8_t kCurve[] = {1,   24,  45,  63,  79,  93,  106, 118,
                              129, 141, 153, 166, 181, 197, 217, 241};

float half_at(const uint8_t* at) { return load(reinterpret_cast<const f16*>(at), 1)[0]; }

// Adds to `count` codes a field of `Bits` at `shift`. Each run of `Run` bytes holds the low fields
// of so many codes, then the next fields of the next so many, and so on.
template <int Bits, int Run>
QUICKSET_INLINE void add_fields(const uint8_t* bytes, int count, int shift, uint8_t* codes) {
  for (; count > 0; bytes += Run)
    for (int low = 0; low < 8 && count > 0; low += Bits, count -= Run, codes += Run)
      for (int i = 0; i < Run; ++i) codes[i] |= (bytes[i] >> low & ((1 << Bits) - 1)) << shift;
}

// The 6-bit factors of Q4_K and Q5_K. The later four have their top bits in the earlier four's
// bytes.
void read_factors(const uint8_t* b, Decoded& d) {
  d.scale = half_at(b), d.bias = -half_at(b + 2), b += 4;
  for (int i = 0; i < 4; ++i)
    for (int side = 0; side < 2; ++side) {
      d.factors[i][side] = b[4 * side + i] & 63;
      d.factors[4 + i][side] = (b[8 + i] >> 4 * side & 15) | b[4 * side + i] >> 6 << 4;
    }
}

void centre(Decoded& d, const uint8_t* scale, int middle) {
  d.scale = half_at(scale), d.bias = -middle * d.scale;
}

void decode(Blocks type, const uint8_t* b, Decoded& d) {
  uint8_t small[16] = {};
  std::memset(d.codes, 0, sizeof d.codes);
  switch (type) {
    case Blocks::q4_0:
      return centre(d, b, 8), add_fields<4, 16>(b + 2, 32, 0, d.codes);
    case Blocks::q4_1:
      d.scale = half_at(b), d.bias = half_at(b + 2);
      return add_fields<4, 16>(b + 4, 32, 0, d.codes);
    case Blocks::q5_0:
      centre(d, b, 16);
      return add_fields<1, 1>(b + 2, 32, 4, d.codes), add_fields<4, 16>(b + 6, 32, 0, d.codes);
    case Blocks::q5_1:
      d.scale = half_at(b), d.bias = half_at(b + 2);
      return add_fields<1, 1>(b + 4, 32, 4, d.codes), add_fields<4, 16>(b + 8, 32, 0, d.codes);
    case Blocks::q8_0:
      for (int i = 0; i < 32; ++i) d.codes[i] = b[2 + i] ^ 128;
      return centre(d, b, 128);
    case Blocks::q2_k:
      d.scale = half_at(b + 80), d.bias = -half_at(b + 82);
      for (int i = 0; i < 16; ++i) d.factors[i][0] = b[i] & 15, d.factors[i][1] = b[i] >> 4;
      return add_fields<2, 32>(b + 16, 256, 0, d.codes);
    case Blocks::q3_k:
      add_fields<4, 8>(b + 96, 16, 0, small), add_fields<2, 4>(b + 104, 16, 4, small);
      for (int i = 0; i < 16; ++i) d.factors[i][0] = d.factors[i][1] = small[i] - 32;
      centre(d, b + 108, 4);
      return add_fields<1, 32>(b, 256, 2, d.codes), add_fields<2, 32>(b + 32, 256, 0, d.codes);
    case Blocks::q4_k:
      return read_factors(b, d), add_fields<4, 32>(b + 16, 256, 0, d.codes);
    case Blocks::q5_k:
      read_factors(b, d);
      return add_fields<1, 32>(b + 16, 256, 4, d.codes), add_fields<4, 32>(b + 48, 256, 0, d.codes);
    case Blocks::q6_k:
      for (int i = 0; i < 16; ++i) d.factors[i][0] = d.factors[i][1] = b[192 + i];
      centre(d, b + 208, 32);
      return add_fields<4, 64>(b, 256, 0, d.codes), add_fields<2, 32>(b + 128, 256, 4, d.codes);
    case Blocks::iq4_nl:
      centre(d, b, 128), add_fields<4, 16>(b + 2, 32, 0, d.codes);
      for (int i = 0; i < 32; ++i) d.codes[i] = kCurve[d.codes[i]];
      return;
    case Blocks::iq4_xs:
      add_fields<4, 1>(b + 4, 8, 0, small), add_fields<2, 1>(b + 2, 8, 4, small);
      for (int i = 0; i < 8; ++i) d.factors[i][0] = d.factors[i][1] = small[i] - 32;
      centre(d, b, 128), add_fields<4, 16>(b + 8, 256, 0, d.codes);
      for (uint8_t& code : d.codes) code = kCurve[code];
      return;
    case Blocks::mxfp4:
      return add_fields<4, 16>(b + 1, 32, 0, d.codes);
  }
}

template <int Bits, int Slot>
void pack_step(const Decoded& d, const uint8_t* block, Packed w, int output, char* step) {
  if (w.format == Format::mxfp4) {
    step[output] = block[0];
  } else {
    f16* header = reinterpret_cast<f16*>(step) + output;
    store(header, splat(d.scale), 1), store(header + kPanel, splat(d.bias), 1);
    for (int i = 0; i < 2 * w.parts && w.parts > 1; ++i)
      step[(4 + i) * kPanel + output] = d.factors[i / 2][i % 2];
  }
  uint32_t* to = reinterpret_cast<uint32_t*>(step + kPanel * Geometry::scale_bytes(w)) + output;
  for (const uint8_t* codes = d.codes; codes < d.codes + w.group; codes += kWholeInputs<Bits>)
    pack_words<Bits, Slot>([&](int i) { return codes[i]; }, to);
}

}  // namespace

Packed format_for(Blocks type) {
  const auto affine = [](int bits, int parts) {
    return Packed{.buffer = {nullptr, Dtype::f16},
                  .format = Format::affine,
                  .bits = bits,
                  .group = parts > 1 ? 256 : 32,
                  .parts = parts};
  };
  switch (type) {
    case Blocks::q4_0:
    case Blocks::q4_1:
      return affine(4, 1);
    case Blocks::q5_0:
    case Blocks::q5_1:
      return affine(5, 1);
    case Blocks::q8_0:
    case Blocks::iq4_nl:
      return affine(8, 1);
    case Blocks::q2_k:
      return affine(2, 16);
    case Blocks::q3_k:
      return affine(3, 16);
    case Blocks::q4_k:
      return affine(4, 8);
    case Blocks::q5_k:
      return affine(5, 8);
    case Blocks::q6_k:
      return affine(6, 16);
    case Blocks::iq4_xs:
      return affine(8, 8);
    case Blocks::mxfp4:
      return {.buffer = {nullptr, Dtype::bf16}, .format = Format::mxfp4, .bits = 4, .group = 32};
  }
  return {};
}

void pack_blocks(Blocks type, const uint8_t* blocks, size_t row_bytes, Packed out) {
  const Geometry geometry(out);
  const size_t block_bytes = row_bytes / geometry.steps;
  with_sizes(out, [&](auto bits, auto slot) {
    parallel_for(out.experts * geometry.panels, packed_bytes(out), [&](int panel) {
      char* steps = panel_at(out, panel);
      std::memset(steps, 0, geometry.panel_bytes());
      for_outputs(out, panel, [&](int output, size_t row) {
        Decoded decoded;
        for (int step = 0; step < geometry.steps; ++step) {
          const uint8_t* block = blocks + row * row_bytes + step * block_bytes;
          decode(type, block, decoded);
          pack_step<bits(), slot()>(decoded, block, out, output,
                                    steps + step * geometry.step_bytes);
        }
      });
    });
  });
}

}  // namespace quickset
