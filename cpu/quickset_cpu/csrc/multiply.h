// x @ weight.T for one row or hundreds, reading the weights from memory once.
//
// This is the loop nest for every format. The kernel for an expanded format supplies:
//   words(w)                  how many 32-bit words of x one step needs, per row
//   stage(w, x, start, to)    makes those words for a whole row of x
//   run<Rows>(w, block)       adds some steps of a panel to a tile of sums
#pragma once

#include <array>

#include "packed.h"
#include "threads.h"

namespace quickset {

// How far ahead weights are fetched when they are multiplied as they come. On AVX2, half a page is
// 7% faster than a block (measured on a Zen 3).
#ifdef QUICKSET_AVX2
constexpr int kNear = 2304;
#else
constexpr int kNear = kBlockBytes;
#endif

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

// One projection's panels for one group of rows: a stretch of memory that is read in order.
struct Stream {
  const Projection* projection;
  const Group* group;
  Packed w;  // as it is multiplied
  Geometry stored, geometry;
  const char* data;
  int block_inputs, blocks;  // of a panel
  int early, share;          // of the prefetching, in 1/64ths: for expanding, and for each tile

  Stream(const Projection& p, const Group& g)
      : projection(&p),
        group(&g),
        w(expanded(p.weight)),
        stored(p.weight),
        geometry(w),
        data(panel_at(p.weight, g.expert * stored.panels)),
        block_inputs(quickset::block_inputs(p.weight)),
        blocks(ceil_div(w.inputs, block_inputs)),
        // Expanding takes about as long as three rows do.
        early(w.format != p.weight.format ? 192 / (g.tiling.rows + 5) : 0),
        share(ceil_div((64 - early) * stored.step_bytes * w.group,
                       g.tiling.count * geometry.step_bytes * p.weight.group)) {}

  size_t bytes() const { return stored.panels * stored.panel_bytes(); }
};

// Adds x times one panel to sums [rows][kPanel], a block of weights at a time. Near the stream's
// end, the prefetching goes on in the next one.
template <class Kernel>
QUICKSET_INLINE void add_panel(const float* staged, const Stream& s, const char* next, int panel,
                               float* sums) {
  const Packed &w = s.w, &weight = s.projection->weight;
  const Tiling tiling = s.group->tiling;
  const int words = Kernel::words(w), per_block = s.block_inputs / w.group;
  const bool is_compact = w.format != weight.format;
  const int distance = is_compact || tiling.count > 1 ? kBlockBytes : kNear;
  alignas(kLine) char block[2 * kBlockBytes];
  Steps from{s.data + panel * s.stored.panel_bytes(), 0,
             (s.group->expert * s.stored.panels + panel) * s.blocks};
  for (int step = 0; step < s.geometry.steps; step += per_block, ++from.block) {
    const int steps = std::min(per_block, s.geometry.steps - step);
    from.count = weight.group == w.group ? steps : ceil_div(steps * w.group, weight.group);
    const int bytes = from.count * s.stored.step_bytes;
    const ptrdiff_t beyond = from.data + distance - (s.data + s.bytes());
    Prefetcher ahead{beyond < -bytes / 2 ? from.data + distance : next + beyond, s.early};
    if (is_compact) expand(weight, from, block, ahead);
    ahead = {ahead.next + bytes * s.early / 64, s.share};
    for (int t = 0, first = 0; t < tiling.count; ++t) {
      const int height = tiling.height(t);
      const float* x = staged + (size_t(first) * s.geometry.steps + step * height) * words;
      with_height(height, [&](auto rows) {
        Kernel::template run<rows()>(
            w, {sums + first * kPanel, x, is_compact ? block : from.data, steps, ahead});
      });
      first += height, ahead.next += steps * s.geometry.step_bytes * s.share / 64;
    }
    from.data += bytes;
  }
}

template <class Kernel>
void multiply_panels(const Product& product, const float* staged, const Stream& s, const char* next,
                     int first, int end) {
  static thread_local std::vector<float> buffer;
  const Projection& p = *s.projection;
  const int rows = s.group->tiling.rows, *order = &product.order[s.group->first];
  const size_t outputs = s.w.outputs;
  float* sums = scratch(buffer, size_t(rows) * kPanel);
  for (int panel = first; panel < end; ++panel) {
    const int output = panel * kPanel, width = std::min<int>(kPanel, outputs - output);
    float start[kPanel] = {};
    if (p.bias.data) read_floats(p.bias, s.group->expert * outputs + output, width, start);
    for (int r = 0; r < rows; ++r) std::memcpy(sums + r * kPanel, start, sizeof start);
    add_panel<Kernel>(staged, s, next, panel, sums);
    with_type(p.out.dtype, [&]<class T>(T) {
      for (int r = 0; r < rows; ++r)
        convert(sums + r * kPanel, p.out.as<T>() + order[r] * outputs + output, width);
    });
  }
}

template <class Kernel>
void multiply(const Product& product) {
  constexpr size_t kTaskWork = 1 << 17;  // products: enough to outweigh handing a task out
  static thread_local std::vector<float> all_rows;
  std::vector<Stream> streams;
  std::vector<std::array<int, 2>> tasks;  // each one's stream and first panel
  streams.reserve(product.groups.size() * product.projections.size());
  size_t work = 0;
  for (const Group& group : product.groups)
    for (const Projection& p : product.projections) {
      const Stream& s = streams.emplace_back(p, group);
      const size_t each = size_t(group.tiling.rows) * kPanel * s.w.inputs;
      const int together = ceil_div(kTaskWork, each);
      for (int panel = 0; panel < s.stored.panels; panel += together)
        tasks.push_back({int(streams.size()) - 1, panel});
      work += each * s.stored.panels;
    }
  tasks.push_back({});

  const size_t words = size_t(streams[0].geometry.steps) * Kernel::words(streams[0].w);
  float* staged = scratch(all_rows, product.order.size() * words);
  stage_rows<Kernel>(streams[0].w, product, words, staged);
  parallel_for(tasks.size() - 1, work, [&](int task) {
    const auto [index, first] = tasks[task];
    const Stream &s = streams[index],
                 &next = streams[std::min<size_t>(index + 1, streams.size() - 1)];
    const int end = tasks[task + 1][1] ? tasks[task + 1][1] : s.stored.panels;
    multiply_panels<Kernel>(product, staged + s.group->first * words, s, next.data, first, end);
  });
}

}  // namespace quickset
