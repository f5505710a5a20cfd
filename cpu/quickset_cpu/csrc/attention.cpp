// Attention for the rows of a tree: each sees the history, its ancestors and itself.
//
// A row gets the very bits that it would get as the next token of a plain sequence:
//   - a score is a sum over the head's dimensions, wherever its key is stored;
//   - the softmax runs over the row's own keys, moved together into position order;
//   - values are summed in slot order, which is position order along any path, and the slots of
//     other branches have weight zero, which changes no sum.
#include "functions.h"
#include "threads.h"
#include "tile.h"

namespace quickset {
namespace {

constexpr int kQueriesPerTask = 48;

template <int Half, size_t... Lane>
QUICKSET_INLINE Vec interleave(Vec a, Vec b, std::index_sequence<Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (Half * kLanes / 2 + Lane / 2 + Lane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(Half * kLanes / 2 + Lane / 2 + Lane % 2 * kLanes)...});
#endif
}

QUICKSET_INLINE void transpose(Vec (&rows)[kLanes]) {
  constexpr auto lanes = std::make_index_sequence<kLanes>{};
  QUICKSET_UNROLL for (int stage = 1; stage < kLanes; stage *= 2) {
    Vec mixed[kLanes];
    QUICKSET_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2], lanes);
      mixed[2 * i + 1] = interleave<1>(rows[i], rows[i + kLanes / 2], lanes);
    }
    QUICKSET_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

// Widens up to kPanel slots to rows of `width` floats, and prefetches the slots after them.
template <class T>
void widen_slots(const T* from, int slots, int dim, int width, float* to) {
  for (int s = 0; s < slots; ++s, from += dim, to += width) {
    for (int d = 0; d < dim; d += 64 / sizeof(T)) __builtin_prefetch(from + kPanel * dim + d);
    for (int d = 0; d < width; d += kLanes) store(to + d, load(from + d, dim - d));
  }
}

// [kPanel][width] to [width][kPanel].
void transpose_panel(const float* from, int width, float* to) {
  for (int s = 0; s < kPanel; s += kLanes) {
    for (int d = 0; d < width; d += kLanes) {
      Vec square[kLanes];
      QUICKSET_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(from + (s + i) * width + d);
      transpose(square);
      QUICKSET_UNROLL for (int i = 0; i < kLanes; ++i) store(to + (d + i) * kPanel + s, square[i]);
    }
  }
}

struct Matrix {
  float* data;
  size_t stride;

  float* operator[](int row) const { return data + row * stride; }
  Matrix from_column(int column) const { return {data + column, stride}; }
};

// sums[rows][kPanel] += x[rows][depth] @ w[depth][kPanel]
void add_product(Matrix sums, Matrix x, Matrix w, Tiling tiling, int depth) {
  for (int t = 0; t < tiling.count; ++t) {
    const int first = tiling.first(t);
    with_height(tiling.height(t), [&](auto rows) {
      Tile<rows()> tile(sums[first], sums.stride);
      for (int i = 0; i < depth; ++i)
        tile.add(x[first] + i, x.stride, load(w[i]), load(w[i] + kLanes));
      tile.save(sums[first], sums.stride);
    });
  }
}

// Turns the scores of `node`, for the slots from `begin` to `end`, into unnormalised weights, and
// returns their sum. The tree's first `trunk` nodes are a chain, so they need no moving.
float weigh(const Attention& a, int trunk, int node, float sink, float* scores, int begin,
            int end) {
  static thread_local std::vector<int> branch;  // the path beyond the trunk, deepest node first
  branch.clear();
  for (; node >= trunk; node = a.parents[node]) branch.push_back(a.past + node - begin);
  const int fork = a.past + node + 1 - begin, length = branch.size(), last = fork + length;
  const int first = a.window ? std::max(0, last - a.window) : 0;

  for (int i = 0; i < length; ++i) scores[fork + i] = scores[branch[length - 1 - i]];
  float* seen = scores + first;
  const float peak = std::max(sink, max_of(seen, last - first));
  const float sum = exponentiate(seen, last - first, peak, 1, seen) + std::exp(sink - peak);
  std::fill(scores, seen, 0.0f);
  std::fill(scores + last, scores + end - begin, 0.0f);
  for (int i = 0; i < length; ++i) std::swap(scores[last - 1 - i], scores[branch[i]]);
  return sum;
}

// The queries of one K/V head, numbered row by row, from `first` on.
template <class T>
void attend(const Attention& a, int trunk, int kv_head, int first, int count, Buffer queries,
            const T* keys, const T* values, Buffer sinks, Buffer out) {
  const int group = a.heads / a.kv_heads;
  const auto head = [&](int q) { return kv_head * group + (first + q) % group; };
  const auto row = [&](int q) { return (first + q) / group; };
  const auto node = [&](int q) { return a.nodes - a.rows + row(q); };
  const int begin = a.window ? std::max(0, a.past + 1 - a.window) : 0;
  const int end = a.past + node(count - 1) + 1;
  const Tiling tiling(count);

  static thread_local std::vector<float> buffers[5];
  const auto matrix = [](int buffer, int rows, size_t stride) {
    return Matrix{scratch(buffers[buffer], rows * stride), stride};
  };
  const int key_width = round_up(a.key_dim, kLanes), value_width = round_up(a.value_dim, kPanel);
  const Matrix scaled = matrix(0, count, key_width), sums = matrix(1, count, value_width);
  // An odd number of cache lines per row keeps a tile's rows out of each other's cache sets.
  const Matrix scores = matrix(2, count, round_up(end - begin, 32) + 16);
  const Matrix turned = matrix(3, key_width, kPanel);
  float* widened = matrix(4, kPanel, std::max(key_width, value_width)).data;

  for (int q = 0; q < count; ++q) {
    read_floats(queries, (size_t(head(q)) * a.rows + row(q)) * a.key_dim, a.key_dim, scaled[q]);
    for (int d = 0; d < a.key_dim; ++d) scaled[q][d] *= a.scale;
  }
  std::fill(scores[0], scores[count], 0.0f);
  for (int slot = begin; slot < end; slot += kPanel) {
    const int slots = std::min(kPanel, end - slot);
    widen_slots(keys + size_t(slot) * a.key_dim, slots, a.key_dim, key_width, widened);
    transpose_panel(widened, key_width, turned.data);
    add_product(scores.from_column(slot - begin), scaled, turned, tiling, a.key_dim);
  }

  float totals[kQueriesPerTask];
  for (int q = 0; q < count; ++q) {
    float sink = -INFINITY;
    if (sinks.data) read_floats(sinks, head(q), 1, &sink);
    totals[q] = weigh(a, trunk, node(q), sink, scores[q], begin, end);
  }

  std::fill(sums[0], sums[count], 0.0f);
  for (int slot = begin; slot < end; slot += kPanel) {
    const int slots = std::min(kPanel, end - slot);
    widen_slots(values + size_t(slot) * a.value_dim, slots, a.value_dim, value_width, widened);
    for (int d = 0; d < value_width; d += kPanel)
      add_product(sums.from_column(d), scores.from_column(slot - begin),
                  {widened + d, size_t(value_width)}, tiling, slots);
  }
  for (int q = 0; q < count; ++q) {
    for (int d = 0; d < a.value_dim; ++d) sums[q][d] /= totals[q];
    write_floats(sums[q], a.value_dim, out, (size_t(head(q)) * a.rows + row(q)) * a.value_dim);
  }
}

}  // namespace

void attention(const Attention& a, Buffer queries, Buffer keys, Buffer values, Buffer sinks,
               Buffer out) {
  int trunk = 1;
  while (trunk < a.nodes && a.parents[trunk] == trunk - 1) ++trunk;

  const int per_head = a.rows * a.heads / a.kv_heads;
  const int for_all_threads = std::min(per_head, ceil_div(thread_count(), a.kv_heads));
  const int parts = std::max(ceil_div(per_head, kQueriesPerTask), for_all_threads);
  const size_t work = size_t(a.rows) * a.heads * (a.past + a.nodes) * a.key_dim;
  with_type(keys.dtype, [&]<class T>(T) {
    parallel_for(a.kv_heads * parts, work, [&](int task) {
      const int kv_head = task / parts, part = task % parts;
      const int first = part * per_head / parts, count = (part + 1) * per_head / parts - first;
      const size_t slot = size_t(kv_head) * a.capacity;
      attend(a, trunk, kv_head, first, count, queries, keys.as<T>() + slot * a.key_dim,
             values.as<T>() + slot * a.value_dim, sinks, out);
    });
  });
}

}  // namespace quickset
