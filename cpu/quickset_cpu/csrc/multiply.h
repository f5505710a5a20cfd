// x @ weight.T for one row or hundreds, reading the weights from memory once.
//
// This is the loop nest for every format. A format supplies:
//   words(w)                  how many 32-bit words of x one step needs, per row
//   stage(w, x, start, to)    makes those words for a whole row of x
//   run<Rows>(w, block)       adds some steps of a panel to a tile of sums
#pragma once

#include "packed.h"
#include "threads.h"

namespace quickset {

constexpr int kBlockBytes = 16384;  // of weights: stays in L1 while every tile of rows uses it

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
template <class Format>
const float* stage_rows(Packed w, Buffer x, Tiling tiling) {
  static thread_local std::vector<float> all_rows, one_row;
  const size_t words = size_t(Geometry(w).steps) * Format::words(w);
  float* staged = scratch(all_rows, tiling.rows * words);
  parallel_for(tiling.count, tiling.rows * words, [&](int t) {
    const int first = tiling.first(t), height = tiling.height(t);
    float* tile = staged + first * words;
    if (height == 1) return Format::stage(w, x, size_t(first) * w.inputs, tile);
    float* row = scratch(one_row, words);
    for (int r = 0; r < height; ++r) {
      Format::stage(w, x, size_t(first + r) * w.inputs, row);
      for (size_t i = 0; i < words; ++i) tile[i * height + r] = row[i];
    }
  });
  return staged;
}

template <class Format>
void multiply_panel(const float* staged, Tiling tiling, const Projection& p, int panel) {
  static thread_local std::vector<float> buffer;
  const Packed w = p.weight;
  const Geometry geometry(w);
  const int output = panel * kPanel, width = std::min(kPanel, w.outputs - output);
  float start[kPanel] = {}, *sums = scratch(buffer, size_t(tiling.rows) * kPanel);
  if (p.bias.data) read_floats(p.bias, output, width, start);
  for (int r = 0; r < tiling.rows; ++r) std::memcpy(sums + r * kPanel, start, sizeof start);

  const char* weights = panel_at(w, p.expert * geometry.panels + panel);
  const int most = ceil_div(kBlockBytes, geometry.step_bytes), share = ceil_div(64, tiling.count);
  for (int step = 0; step < geometry.steps; step += most) {
    const int steps = std::min(most, geometry.steps - step), bytes = steps * geometry.step_bytes;
    for (int t = 0, first = 0; t < tiling.count; ++t) {
      const int height = tiling.height(t);
      const size_t words = (size_t(first) * geometry.steps + step * height) * Format::words(w);
      const Prefetcher ahead{weights + kBlockBytes + t * bytes * share / 64, share};
      with_height(height, [&](auto rows) {
        Format::template run<rows()>(
            w, {sums + first * kPanel, staged + words, weights, steps, ahead});
      });
      first += height;
    }
    weights += bytes;
  }
  with_type(p.out.dtype, [&]<class T>(T) {
    for (int r = 0; r < tiling.rows; ++r)
      convert(sums + r * kPanel, p.out.as<T>() + size_t(r) * w.outputs + output, width);
  });
}

template <class Format>
void multiply(Buffer x, int rows, std::span<const Projection> projections) {
  const Tiling tiling(rows);
  const float* staged = stage_rows<Format>(projections[0].weight, x, tiling);
  const auto panels_of = [](const Projection& p) { return ceil_div(p.weight.outputs, kPanel); };
  int panels = 0;
  for (const Projection& p : projections) panels += panels_of(p);
  parallel_for(panels, size_t(rows) * panels * kPanel * projections[0].weight.inputs,
               [&](int panel) {
                 const Projection* p = projections.data();
                 while (panel >= panels_of(*p)) panel -= panels_of(*p++);
                 multiply_panel<Format>(staged, tiling, *p, panel);
               });
}

}  // namespace quickset
