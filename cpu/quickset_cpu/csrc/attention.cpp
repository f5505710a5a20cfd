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
constexpr int kAhead = 4 * kPanel;  // slots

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

// Copies a ragged panel into kPanel rows of `width`, so that whole vectors can be read from it.
template <class T>
const T* padded(const T* from, int slots, int dim, int width) {
  if (slots == kPanel && dim == width) return from;
  static thread_local std::vector<T> buffer;
  buffer.assign(kPanel * width, T{});
  for (int s = 0; s < slots; ++s) std::copy_n(from + s * dim, dim, &buffer[s * width]);
  return buffer.data();
}

// 8-bit slots become floats on the way.
const float* padded(const int8_t* from, int slots, int dim, int width) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  static thread_local std::vector<float> buffer;
  float* to = scratch(buffer, kPanel * width);
  if (slots < kPanel || dim < width) std::fill_n(to, kPanel * width, 0.0f);
  for (int s = 0; s < slots; ++s, from += packed_width(dim)) {
    const auto scale = [&](int d) { return read<float>(from + dim + d / kSlotGroup * 4); };
    int d = 0;
    for (; d + kLanes <= dim; d += kLanes) {
      const Ints whole = __builtin_convertvector(read<Bytes>(from + d), Ints);
      store(to + s * width + d, __builtin_convertvector(whole, Vec) * scale(d));
    }
    for (; d < dim; ++d) to[s * width + d] = from[d] * scale(d);
  }
  return to;
}

template <class T>
constexpr int slot_width(int dim) {
  return std::is_same_v<T, int8_t> ? packed_width(dim) : dim;
}

// [kPanel][width] to floats [width][kPanel]. Two bf16 make the journey as one word.
template <class T>
void transpose_panel(const T* from, int width, float* to) {
  constexpr bool kPairs = std::is_same_v<T, bf16>;
  for (int s = 0; s < kPanel; s += kLanes) {
    for (int d = 0; d < width; d += kPairs ? 2 * kLanes : kLanes) {
      Vec square[kLanes];
      QUICKSET_UNROLL for (int i = 0; i < kLanes; ++i) {
        const T* row = from + (s + i) * width + d;
        square[i] = kPairs ? read<Vec>(row) : load(row);
      }
      transpose(square);
      QUICKSET_UNROLL for (int i = 0; i < kLanes; ++i) {
        if constexpr (kPairs) {
          store(to + (d + 2 * i) * kPanel + s, Vec(Words(square[i]) << 16));
          store(to + (d + 2 * i + 1) * kPanel + s, Vec(Words(square[i]) & 0xffff0000));
        } else {
          store(to + (d + i) * kPanel + s, square[i]);
        }
      }
    }
  }
}

struct Matrix {
  float* data;
  size_t stride;

  float* operator[](int row) const { return data + row * stride; }
  Matrix from_column(int column) const { return {data + column, stride}; }
};

// w[depth][kPanel], and the stored slots to fetch while it is being used.
template <class W, class Stored>
struct Operand {
  const W* w;
  int stride, depth;
  const Stored* ahead;
};

template <class W, class Stored>
Operand(const W*, int, int, const Stored*) -> Operand<W, Stored>;

template <int Rows, class W, class Stored>
__attribute__((noinline)) void add_tile(Matrix sums, Matrix x, Operand<W, Stored> o,
                                        Prefetcher ahead) {
  Tile<Rows> tile(sums.data, sums.stride);
  for (int i = 0; i < o.depth; ++i, o.w += o.stride) {
    ahead.advance<kPanel * sizeof(Stored)>();
    tile.add(x.data + i, x.stride, load(o.w), load(o.w + kLanes));
  }
  tile.save(sums.data, sums.stride);
}

// sums[rows][kPanel] += x[rows][depth] @ w
template <class W, class Stored>
void add_product(Matrix sums, Matrix x, Operand<W, Stored> o, int rows) {
  const int share = ceil_div(64, ceil_div(rows, kTileRows));
  for (int first = 0; first < rows; first += kTileRows, o.ahead += o.depth * kPanel * share / 64) {
    const Prefetcher ahead{reinterpret_cast<const char*>(o.ahead), share};
    with_height(std::min(kTileRows, rows - first), [&](auto height) {
      add_tile<height()>({sums[first], sums.stride}, {x[first], x.stride}, o, ahead);
    });
  }
}

// Turns the scores of `node`, for the slots from `begin` to `end`, into unnormalised weights, and
// returns their sum. The tree's first `trunk` nodes are a chain, so they need no moving.
float weigh(const Attention& a, int trunk, int node, int window, float sink, float* scores,
            int begin, int end) {
  static thread_local std::vector<int> branch;  // the path beyond the trunk, deepest node first
  branch.clear();
  for (; node >= trunk; node = a.parents[node]) branch.push_back(a.past + node - begin);
  const int fork = a.past + node + 1 - begin, length = branch.size(), last = fork + length;
  const int first = window ? std::max(0, last - window) : 0;

  for (int i = 0; i < length; ++i) scores[fork + i] = scores[branch[length - 1 - i]];
  float* seen = scores + first;
  for (int i = 0, count = last - first; a.softcap && i < count; i += kLanes)
    store(seen + i, tanh(load(seen + i, count - i) / a.softcap) * a.softcap, count - i);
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
  const int key_stride = slot_width<T>(a.key_dim), value_stride = slot_width<T>(a.value_dim);

  static thread_local std::vector<float> buffers[4];
  const auto matrix = [](int buffer, int rows, size_t stride) {
    return Matrix{scratch(buffers[buffer], rows * stride), stride};
  };
  const int key_width = round_up(a.key_dim, kPanel), value_width = round_up(a.value_dim, kPanel);
  const Matrix scaled = matrix(0, count, key_width), sums = matrix(1, count, value_width);
  // An odd number of cache lines per row keeps a tile's rows out of each other's cache sets.
  const Matrix scores = matrix(2, count, round_up(end - begin, 32) + 16);
  float* turned = matrix(3, key_width, kPanel).data;

  for (int q = 0; q < count; ++q) {
    read_floats(queries, (size_t(head(q)) * a.rows + row(q)) * a.key_dim, a.key_dim, scaled[q]);
    for (int d = 0; d < a.key_dim; ++d) scaled[q][d] *= a.scale;
  }
  std::fill(scores[0], scores[count], 0.0f);
  for (int slot = begin; slot < end; slot += kPanel) {
    const int slots = std::min(kPanel, end - slot);
    const T* panel = keys + size_t(slot) * key_stride;
    transpose_panel(padded(panel, slots, a.key_dim, key_width), key_width, turned);
    add_product(scores.from_column(slot - begin), scaled,
                Operand<float, T>{turned, kPanel, a.key_dim, panel + kAhead * key_stride}, count);
  }

  float totals[kQueriesPerTask];
  for (int q = 0; q < count; ++q) {
    float sink = -INFINITY;
    if (sinks.data) read_floats(sinks, head(q), 1, &sink);
    const int window = a.reach ? a.reach[row(q)] : a.window;
    totals[q] = weigh(a, trunk, node(q), window, sink, scores[q], begin, end);
  }

  std::fill(sums[0], sums[count], 0.0f);
  for (int slot = begin; slot < end; slot += kPanel) {
    const int slots = std::min(kPanel, end - slot);
    const T* panel = values + size_t(slot) * value_stride;
    const T* ahead = panel + kAhead * value_stride;
    const auto* dense = padded(panel, slots, a.value_dim, value_width);
    for (int d = 0; d < value_width; d += kPanel)
      add_product(sums.from_column(d), scores.from_column(slot - begin),
                  Operand{dense + d, value_width, slots, ahead + d * kPanel}, count);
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
  const auto run = [&]<class T>(T) {
    parallel_for(a.kv_heads * parts, work, [&](int task) {
      const int kv_head = task / parts, part = task % parts;
      const int first = part * per_head / parts, count = (part + 1) * per_head / parts - first;
      const size_t slot = size_t(kv_head) * a.capacity;
      attend(a, trunk, kv_head, first, count, queries,
             keys.as<T>() + slot * slot_width<T>(a.key_dim),
             values.as<T>() + slot * slot_width<T>(a.value_dim), sinks, out);
    });
  };
  keys.dtype == Dtype::i8 ? run(int8_t{}) : with_type(keys.dtype, run);
}

// The rows of a text pose as the query heads of one token, the last, which sees the whole text.
void attend_texts(std::span<const int> lengths, int heads, int dim, Buffer queries, Buffer keys,
                  Buffer values, Buffer out) {
  struct Task {
    size_t start;  // of the head, in the text's first row
    int length, first, count;
  };
  constexpr int kRowsPerTask = 8 * kQueriesPerTask;
  const size_t stride = size_t(heads) * dim;
  std::vector<Task> tasks;
  size_t row = 0, work = 0;
  for (int length : lengths) {
    for (int head = 0; head < heads; ++head)
      for (int first = 0; first < length; first += kRowsPerTask)
        tasks.push_back({row * stride + size_t(head) * dim, length, first,
                         std::min(kRowsPerTask, length - first)});
    row += length, work += stride * length * length;
  }
  parallel_for(tasks.size(), work, [&](int index) {
    const Task t = tasks[index];
    static thread_local std::vector<float> buffers[4];
    const auto gathered = [&](int buffer, Buffer from, int first, int count) {
      float* to = scratch(buffers[buffer], size_t(count) * dim);
      for (int r = 0; r < count; ++r)
        read_floats(from, t.start + (first + r) * stride, dim, to + r * dim);
      return to;
    };
    float *k = gathered(0, keys, 0, t.length), *v = gathered(1, values, 0, t.length);
    float *q = gathered(2, queries, t.first, t.count), *mixed = scratch(buffers[3], t.count * dim);
    const int32_t root = -1;
    const Attention a{.heads = t.count,
                      .kv_heads = 1,
                      .key_dim = dim,
                      .value_dim = dim,
                      .rows = 1,
                      .capacity = t.length,
                      .past = t.length - 1,
                      .nodes = 1,
                      .parents = &root,
                      .scale = 1 / std::sqrt(float(dim))};
    for (int first = 0; first < t.count; first += kQueriesPerTask)
      attend(a, 1, 0, first, std::min(kQueriesPerTask, t.count - first), {q}, k, v, {}, {mixed});
    for (int r = 0; r < t.count; ++r)
      write_floats(mixed + r * dim, dim, out, t.start + (t.first + r) * stride);
  });
}

void pack_slots(Buffer x, int slots, int dim, Buffer out) {
  parallel_for(slots, size_t(slots) * dim * 4, [&](int slot) {
    int8_t* to = out.as<int8_t>() + size_t(slot) * packed_width(dim);
    for (int first = 0; first < dim; first += kSlotGroup) {
      const int count = std::min(kSlotGroup, dim - first);
      float group[kSlotGroup], peak = 1e-30f;
      read_floats(x, size_t(slot) * dim + first, count, group);
      for (int i = 0; i < count; ++i) peak = std::max(peak, std::abs(group[i]));
      const float scale = peak / 127;
      for (int i = 0; i < count; ++i) to[first + i] = int8_t(std::nearbyint(group[i] / scale));
      std::memcpy(to + dim + first / kSlotGroup * 4, &scale, 4);
    }
  });
}

}  // namespace quickset
