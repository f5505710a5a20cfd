// x @ weight.T for one row or hundreds, reading the weights from memory once.
//
// This is the loop nest for every format. The kernel for an expanded format supplies:
//   words(w)                  how many 32-bit words of x one step needs, per row
//   stage(w, x, start, to)    makes those words for a whole row of x
//   run<Rows>(w, block)       adds some steps of a panel to a tile of sums
#pragma once

#include "packed.h"
#include "threads.h"

namespace quickset {

struct Block {
  float* sums;     // [rows][kPanel]
  const float* x;  // [step][word][row]
  const char* weights;
  int steps;
  Prefetcher ahead;
};

void multiply_floats(Buffer x, int rows, std::span<const Projection> projections);
void multiply_quantised(Buffer x, int rows, std::span<const Projection> projections);

// Lays x out as [tile][step][word][row of the tile], the order in which the steps read it.
template <class Kernel>
const float* stage_rows(Packed w, Buffer x, Tiling tiling) {
  static thread_local std::vector<float> all_rows, one_row;
  const size_t words = size_t(Geometry(w).steps) * Kernel::words(w);
  float* staged = scratch(all_rows, tiling.rows * words);
  parallel_for(tiling.count, tiling.rows * words, [&](int t) {
    const int first = tiling.first(t), height = tiling.height(t);
    float* tile = staged + first * words;
    if (height == 1) return Kernel::stage(w, x, size_t(first) * w.inputs, tile);
    float* row = scratch(one_row, words);
    for (int r = 0; r < height; ++r) {
      Kernel::stage(w, x, size_t(first + r) * w.inputs, row);
      for (size_t i = 0; i < words; ++i) tile[i * height + r] = row[i];
    }
  });
  return staged;
}

// Adds x times one panel to sums [rows][kPanel], a block of weights at a time.
template <class Kernel>
void add_panel(const float* staged, Tiling tiling, const Projection& p, int panel, float* sums) {
  const Packed w = expanded(p.weight);
  const Geometry stored(p.weight), geometry(w);
  // Expanding takes about as long as three rows do, and so has that share of the prefetching.
  const bool is_compact = w.format != p.weight.format;
  const int early = is_compact ? 192 / (tiling.rows + 5) : 0;
  const int most = block_inputs(p.weight), index = p.expert * stored.panels + panel;
  const int share =
      ceil_div((64 - early) * stored.panel_bytes(), tiling.count * geometry.panel_bytes());
  alignas(kLine) char block[2 * kBlockBytes];
  Steps from{panel_at(p.weight, index), 0, index * ceil_div(w.inputs, most)};
  for (int input = 0; input < w.inputs; input += most, ++from.block) {
    const int inputs = std::min(most, w.inputs - input), steps = ceil_div(inputs, w.group);
    from.count = ceil_div(inputs, p.weight.group);
    const int bytes = from.count * stored.step_bytes;
    Prefetcher ahead{from.data + kBlockBytes, early};
    if (is_compact) expand(p.weight, from, block, ahead);
    ahead = {ahead.next + bytes * early / 64, share};
    for (int t = 0, first = 0; t < tiling.count; ++t) {
      const int height = tiling.height(t);
      const size_t words =
          (size_t(first) * geometry.steps + input / w.group * height) * Kernel::words(w);
      with_height(height, [&](auto rows) {
        Kernel::template run<rows()>(w, {sums + first * kPanel, staged + words,
                                         is_compact ? block : from.data, steps, ahead});
      });
      first += height, ahead.next += steps * geometry.step_bytes * share / 64;
    }
    from.data += bytes;
  }
}

template <class Kernel>
void multiply_panel(const float* staged, Tiling tiling, const Projection& p, int panel) {
  static thread_local std::vector<float> buffer;
  const Packed w = p.weight;
  const int output = panel * kPanel, width = std::min(kPanel, w.outputs - output);
  float start[kPanel] = {}, *sums = scratch(buffer, size_t(tiling.rows) * kPanel);
  if (p.bias.data) read_floats(p.bias, output, width, start);
  for (int r = 0; r < tiling.rows; ++r) std::memcpy(sums + r * kPanel, start, sizeof start);
  add_panel<Kernel>(staged, tiling, p, panel, sums);
  with_type(p.out.dtype, [&]<class T>(T) {
    for (int r = 0; r < tiling.rows; ++r)
      convert(sums + r * kPanel, p.out.as<T>() + size_t(r) * w.outputs + output, width);
  });
}

template <class Kernel>
void multiply(Buffer x, int rows, std::span<const Projection> projections) {
  const Tiling tiling(rows);
  const float* staged = stage_rows<Kernel>(expanded(projections[0].weight), x, tiling);
  const auto panels_of = [](const Projection& p) { return ceil_div(p.weight.outputs, kPanel); };
  int panels = 0;
  for (const Projection& p : projections) panels += panels_of(p);
  parallel_for(panels, size_t(rows) * panels * kPanel * projections[0].weight.inputs,
               [&](int panel) {
                 const Projection* p = projections.data();
                 while (panel >= panels_of(*p)) panel -= panels_of(*p++);
                 multiply_panel<Kernel>(staged, tiling, *p, panel);
               });
}

}  // namespace quickset
