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

// The rows of the output that go through one expert. They are staged from row `first` on.
struct Group {
  int expert, first;
  Tiling tiling;
};

struct Product {
  Buffer x;
  std::span<const int> order;  // the rows of the output, group by group
  int fan;
  std::span<const Group> groups;
  std::span<const Projection> projections;  // of one expanded format
};

void multiply_floats(const Product& product);
void multiply_quantised(const Product& product);

// Lays x out as [group][tile][step][word][row of the tile], the order in which the steps read it.
template <class Kernel>
void stage_rows(Packed w, const Product& p, size_t words, float* staged) {
  static thread_local std::vector<std::pair<int, int>> buffer;
  auto& tiles = buffer;  // each one's first row and height
  tiles.clear();
  for (const Group& g : p.groups)
    for (int t = 0; t < g.tiling.count; ++t)
      tiles.emplace_back(g.first + g.tiling.first(t), g.tiling.height(t));
  parallel_for(tiles.size(), 4 * p.order.size() * words, [&](int t) {
    static thread_local std::vector<float> one_row;
    const auto [first, height] = tiles[t];
    float *tile = staged + first * words, *row = height == 1 ? tile : scratch(one_row, words);
    for (int r = 0; r < height; ++r) {
      Kernel::stage(w, p.x, size_t(p.order[first + r] / p.fan) * w.inputs, row);
      for (size_t i = 0; i < words && height > 1; ++i) tile[i * height + r] = row[i];
    }
  });
}

// What all panels of one projection have in common.
struct Panels {
  const Projection* projection;
  Packed w;  // as it is multiplied
  Geometry stored, geometry;
  const char* data;
  int block_inputs, blocks;  // of a panel
  int lead;                  // how many panels ahead the prefetching is

  explicit Panels(const Projection& p)
      : projection(&p),
        w(expanded(p.weight)),
        stored(p.weight),
        geometry(w),
        data(panel_at(p.weight, 0)),
        block_inputs(quickset::block_inputs(p.weight)),
        blocks(ceil_div(w.inputs, block_inputs)),
        lead(ceil_div(kBlockBytes, stored.panel_bytes())) {}

  const char* at(int index) const { return data + index * stored.panel_bytes(); }
};

// Adds x times one panel to sums [rows][kPanel], a block of weights at a time. `later` is the panel
// that the thread will read `lead` panels from now.
template <class Kernel>
void add_panel(const float* staged, Tiling tiling, const Panels& p, int index, const char* later,
               float* sums) {
  const Packed &w = p.w, &weight = p.projection->weight;
  const int panel_bytes = p.stored.panel_bytes();
  // Expanding takes about as long as three rows do, and so has that share of the prefetching.
  const bool is_compact = w.format != weight.format;
  const int early = is_compact ? 192 / (tiling.rows + 5) : 0;
  const int share =
      ceil_div(int64_t(64 - early) * panel_bytes, tiling.count * p.geometry.panel_bytes());
  alignas(kLine) char block[2 * kBlockBytes];
  Steps from{p.at(index), 0, index * p.blocks};
  for (int input = 0; input < w.inputs; input += p.block_inputs, ++from.block) {
    const int inputs = std::min(p.block_inputs, w.inputs - input),
              steps = ceil_div(inputs, w.group);
    from.count = ceil_div(inputs, weight.group);
    const int bytes = from.count * p.stored.step_bytes;
    const int target = from.data - p.at(index) + std::min(kBlockBytes, panel_bytes);
    Prefetcher ahead{target < panel_bytes ? p.at(index) + target : later + target - panel_bytes,
                     early};
    if (is_compact) expand(weight, from, block, ahead);
    ahead = {ahead.next + bytes * early / 64, share};
    for (int t = 0, first = 0; t < tiling.count; ++t) {
      const int height = tiling.height(t);
      const size_t words =
          (size_t(first) * p.geometry.steps + input / w.group * height) * Kernel::words(w);
      with_height(height, [&](auto rows) {
        Kernel::template run<rows()>(w, {sums + first * kPanel, staged + words,
                                         is_compact ? block : from.data, steps, ahead});
      });
      first += height, ahead.next += steps * p.geometry.step_bytes * share / 64;
    }
    from.data += bytes;
  }
}

template <class Kernel>
void multiply(const Product& product) {
  static thread_local std::vector<float> all_rows;
  const std::vector<Panels> matrices(product.projections.begin(), product.projections.end());
  const Packed w = matrices[0].w;
  const size_t words = size_t(matrices[0].geometry.steps) * Kernel::words(w);
  float* staged = scratch(all_rows, product.order.size() * words);
  stage_rows<Kernel>(w, product, words, staged);

  struct Task {
    const Group* group;
    const Panels* matrix;
    int panel, index;  // within the expert, and among all experts' panels
  };
  int panels = 0;
  for (const Panels& p : matrices) panels += p.stored.panels;
  const int tasks = panels * product.groups.size();
  const auto task_at = [&](int task) {
    const Panels* p = matrices.data();
    int panel = task % panels;
    while (panel >= p->stored.panels) panel -= p++->stored.panels;
    const Group* group = &product.groups[task / panels];
    return Task{group, p, panel, group->expert * p->stored.panels + panel};
  };
  parallel_for(tasks, product.order.size() * panels * kPanel * w.inputs, [&](int task) {
    static thread_local std::vector<float> buffer;
    const Task own = task_at(task), later = task_at(std::min(task + own.matrix->lead, tasks - 1));
    const Group* group = own.group;
    const Panels* p = own.matrix;
    const auto& [weight, bias, out] = *p->projection;
    const int rows = group->tiling.rows, output = own.panel * kPanel;
    const int width = std::min(kPanel, weight.outputs - output);
    float start[kPanel] = {}, *sums = scratch(buffer, size_t(rows) * kPanel);
    if (bias.data) read_floats(bias, size_t(group->expert) * weight.outputs + output, width, start);
    for (int r = 0; r < rows; ++r) std::memcpy(sums + r * kPanel, start, sizeof start);
    add_panel<Kernel>(staged + group->first * words, group->tiling, *p, own.index,
                      later.matrix->at(later.index), sums);
    const int* order = &product.order[group->first];
    const auto at = [&](int r) { return size_t(order[r]) * p->w.outputs + output; };
    with_type(out.dtype, [&, to = out]<class T>(T) {
      for (int r = 0; r < rows; ++r) convert(sums + r * kPanel, to.as<T>() + at(r), width);
    });
  });
}

}  // namespace quickset
