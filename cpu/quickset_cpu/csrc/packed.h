// How a weight matrix is stored for matmul.
//
// It is cut into panels of kPanel outputs, and each panel into steps along the inputs, so that a
// thread reads one unbroken stream. A step holds one group of inputs for every output of the panel:
//
//   f16, f32       [input][output]
//   bf16           [output][input], so that the two inputs share a word
//   narrowed       two steps of bf16 in three quarters of the space: see narrowing.cpp
//   affine, bytes  [output] scales, [output] biases, then [word][output]
//   with parts     [output] scales, [output] biases, [part][2][output] signed bytes, then the same
//   mxfp, nvfp     [output] one-byte scales, then [word][output]
//
// A quantised word is cut into slots, and neighbouring inputs take neighbouring slots. So a shift
// and a mask give a "piece": the next few inputs of every output, as a dot product takes them.
#pragma once

#include "tile.h"

namespace quickset {

constexpr int kBlockBytes = 16384;      // of weights: stays in L1 while every tile of rows uses it
constexpr int kWordBytes = 4 * kPanel;  // one word of every output

inline Packed as_floats(Packed w, Dtype dtype) {
  w.buffer.dtype = dtype, w.format = Format::floats, w.bits = 8 * size_of(dtype), w.group = 2;
  return w;
}

// The formats that matmul multiplies directly stay as they are. The others become one of those, a
// block at a time, in L1.
inline Packed expanded(Packed w) {
  if (w.format == Format::narrowed || w.format == Format::mxfp8) return as_floats(w, Dtype::bf16);
  if (w.format == Format::floats || (w.format == Format::affine && w.bits % 4 == 0)) return w;
  if (w.format != Format::affine) w.buffer.dtype = Dtype::f32;
  w.format = Format::bytes, w.bits = 8;
  return w;
}

// In bits. 8-bit weights meet 16-bit inputs, which Arm's dot products take a byte at a time.
constexpr int slot_size(Format format, int bits) {
#ifdef QUICKSET_SDOT
  if (format == Format::affine) return 8;
#endif
  return bits == 8 && format != Format::bytes ? 16 : 8;
}

// Where an input begins, among its output's words. What does not fit goes on in the next word.
struct Place {
  int word, slot, shift;  // the slot's first bit in the word, and the input's in the slot

  constexpr Place(int input, int bits, int size)
      : word(input / (32 / size) * bits / size),
        slot(input % (32 / size) * size),
        shift(input / (32 / size) * bits % size) {}
};

struct Geometry {
  int header_bytes, step_bytes, steps, panels;  // of one expert

  explicit Geometry(Packed w)
      : header_bytes(kPanel * scale_bytes(w)),
        step_bytes(header_bytes + kPanel * w.group * w.bits / 8),
        steps(ceil_div(w.inputs, w.group)),
        panels(ceil_div(w.outputs, kPanel)) {}

  size_t panel_bytes() const { return size_t(steps) * step_bytes; }

  static int scale_bytes(Packed w) {
    if (w.format == Format::floats || w.format == Format::narrowed) return 0;
    const bool has_bias = w.format == Format::affine || w.format == Format::bytes;
    return has_bias ? 2 * size_of(w.buffer.dtype) + (w.parts > 1 ? 2 * w.parts : 0) : 1;
  }
};

inline int block_inputs(Packed w) {
  const Packed whole = expanded(w);
  return ceil_div(kBlockBytes, Geometry(whole).step_bytes) * whole.group;
}

// The panels start at the buffer's first cache line.
inline char* panel_at(Packed w, int panel) {
  const size_t skipped = -reinterpret_cast<size_t>(w.buffer.data) % kLine;
  return w.buffer.as<char>() + skipped + panel * Geometry(w).panel_bytes();
}

// Packs the fewest inputs of one output that fill whole words, given the code of each.
template <int Bits>
constexpr int kWholeInputs = Bits % 4 ? 32 : 16;

template <int Bits, int Slot, class Code>
QUICKSET_INLINE void pack_words(Code code_of, uint32_t*& to) {
  uint32_t words[kWholeInputs<Bits> * Bits / 32] = {};
  _Pragma("GCC unroll 32") for (int i = 0; i < kWholeInputs<Bits>; ++i) {
    const uint32_t code = code_of(i);
    const Place place(i, Bits, Slot);
    words[place.word] |= (code << place.shift & ((1 << Slot) - 1)) << place.slot;
    if (place.shift + Bits > Slot)
      words[place.word + 1] |= code >> (Slot - place.shift) << place.slot;
  }
  for (uint32_t word : words) *to = word, to += kPanel;
}

// Calls body(bits, slot) with the sizes of a quantised format as compile-time constants.
template <class Body>
void with_sizes(Packed w, Body body) {
  using std::integral_constant;
  if (slot_size(w.format, w.bits) == 16)
    return body(integral_constant<int, 8>{}, integral_constant<int, 16>{});
  with_value<2, 3, 4, 5, 6, 8>(w.bits, [&](auto bits) { body(bits, integral_constant<int, 8>{}); });
}

// Calls body(output, row) for each output of a panel, with its row among all experts'.
template <class Body>
void for_outputs(Packed w, int panel, Body body) {
  const int panels = Geometry(w).panels, first = panel % panels * kPanel;
  for (int o = 0; o < std::min(kPanel, w.outputs - first); ++o)
    body(o, size_t(panel / panels) * w.outputs + first + o);
}

// Some steps of a panel, from the start of one of its blocks.
struct Steps {
  const char* data;
  int count;
  int block;  // counted through the whole matrix
};

// Writes the steps as `expanded` describes them, into a buffer of 2 * kBlockBytes.
void expand(Packed w, Steps steps, char* to, Prefetcher ahead);

size_t outlier_bytes(Packed w);
void narrow(Buffer weight, Packed out);
void expand_narrowed(Packed w, Steps steps, char* to, Prefetcher ahead);
void pack_floats(Buffer weight, Packed out, int panel, char* to);  // leaves the padding as it is

}  // namespace quickset
