// How a weight matrix is stored for matmul.
//
// It is cut into panels of kPanel outputs, and each panel into steps along the inputs, so that a
// thread reads one unbroken stream. A step holds, for every output of the panel:
//
//   f16, f32    two inputs:   [input][output]
//   bf16        two inputs:   [output][input], so that they share a word
//   quantised   one group:    [output] scales, [output] biases, then [word][output]
//
// In a quantised word, the first half of the inputs takes the even places and the second half the
// odd ones. One mask, or a shift and a mask, then gives neighbouring inputs in neighbouring lanes.
#pragma once

#include "tile.h"

namespace quickset {

inline int size_of(Dtype dtype) { return dtype == Dtype::f32 ? 4 : 2; }

struct Geometry {
  int step_inputs, step_bytes, steps, panels;  // of one expert

  explicit Geometry(Packed w)
      : step_inputs(w.bits ? w.group : 2),
        step_bytes(kPanel * (2 * size_of(w.buffer.dtype) + w.group * w.bits / 8)),
        steps(ceil_div(w.inputs, step_inputs)),
        panels(ceil_div(w.outputs, kPanel)) {}

  size_t panel_bytes() const { return size_t(steps) * step_bytes; }
};

// The panels start at the buffer's first cache line.
inline char* panel_at(Packed w, int panel) {
  const size_t skipped = -reinterpret_cast<size_t>(w.buffer.data) % kLine;
  return w.buffer.as<char>() + skipped + panel * Geometry(w).panel_bytes();
}

}  // namespace quickset
