// Attention for the rows of a tree: each sees the history, its ancestors and itself.
//
// For the scores, lanes run over the queries. So keys are read as they are stored, and the softmax
// needs no sum across lanes. A row gets the very bits that it would get in a plain sequence:
//   - a score is a sum over the head's dimensions, wherever its key is stored;
//   - weights and values are summed in slot order, which is position order along any path, and the
//     slots of other branches have weight zero, which changes no sum.
#include "functions.h"
#include "threads.h"
#include "tile.h"

namespace quickset {
namespace {

constexpr int kSlots = 4 * kTileRows;  // of a block, which stays in L1
constexpr int kAhead = 2 * kSlots;

// A node of the tree. Walked depth first, its subtree has the numbers from `number` up to `end`.
struct Node {
  int depth = 0, number = 0, end = 1;
};

std::vector<Node> numbered(const int32_t* parents, int count) {
  std::vector<Node> nodes(count);
  std::vector<int> sizes(count, 1);
  for (int i = count - 1; i > 0; --i) sizes[parents[i]] += sizes[i];
  for (int i = 1; i < count; ++i) {
    Node& parent = nodes[parents[i]];
    nodes[i] = {parent.depth + 1, parent.end, parent.end + 1};
    parent.end += sizes[i];
  }
  return nodes;
}

// The slots of one head's keys or values.
template <class T>
struct Slots {
  const T* data;
  int dim;

  int stride() const { return std::is_same_v<T, int8_t> ? packed_width(dim) : dim; }
  const T* at(int slot) const { return data + size_t(slot) * stride(); }

  // What to fetch while using this slot. Past the end that would only waste bandwidth.
  const char* ahead(int slot, int end) const {
    return reinterpret_cast<const char*>(at(slot + kAhead < end ? slot + kAhead : slot));
  }

  void fetch_first(int begin, int end) const {
    const char* from = reinterpret_cast<const char*>(at(begin));
    const size_t bytes = std::min(kAhead, end - begin) * stride() * sizeof(T);
    for (size_t i = 0; i < bytes; i += kLine) __builtin_prefetch(from + i, 0, 2);
  }

  // As rows of whole panels, padded with zeros.
  const float* as_floats(int first, int count) const {
    const int width = round_up(dim, kPanel);
    static thread_local std::vector<float> buffer;
    float* to = scratch(buffer, kSlots * width);
    for (int s = 0; s < count; ++s)
      for (int d = 0; d < width; d += kLanes) store(to + s * width + d, lanes(at(first + s), d));
    return to;
  }

  QUICKSET_INLINE Vec lanes(const T* slot, int d) const {
    if (d >= dim) return Vec{};
    if constexpr (std::is_same_v<T, int8_t>)
      return load(slot + d, dim - d) * read<float>(slot + dim + d / kSlotGroup * 4);
    else
      return load(slot + d, dim - d);
  }
};

// Words [slots][stride] of keys against words [depth][queries] of queries.
template <int Rows, int Vectors, bool Pairs>
__attribute__((noinline)) void score_tile(const float* keys, size_t stride, const float* queries,
                                          int depth, float* scores, Prefetcher ahead) {
  Vec sums[Rows][Vectors] = {};
  for (int d = 0; d < depth; ++d, queries += Vectors * kLanes) {
    ahead.advance<kLine>();
    QUICKSET_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec key = Vec(Ints{} + read<int32_t>(keys + r * stride + d));
      QUICKSET_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Vec query = load(queries + v * kLanes);
        if constexpr (Pairs)
          sums[r][v] = accumulate_pairs(sums[r][v], query, key);
        else
          sums[r][v] = accumulate(sums[r][v], query, key);
      }
    }
  }
  QUICKSET_UNROLL for (int r = 0; r < Rows; ++r) {
    QUICKSET_UNROLL for (int v = 0; v < Vectors; ++v)
        store(scores + (r * Vectors + v) * kLanes, sums[r][v]);
  }
}

// One panel of some queries' sums gains weights [slots][width] times values [slots][stride].
struct Mixing {
  float* sums;
  const float* weights;
  int slots, width, stride;
  Prefetcher ahead;
};

template <int Rows, class V>
__attribute__((noinline)) void mix_tile(Mixing m, const V* values) {
  Tile<Rows> tile(m.sums, m.stride);
  for (int s = 0; s < m.slots; ++s, values += m.stride, m.weights += m.width) {
    m.ahead.advance<kPanel * sizeof(V)>();
    tile.add(m.weights, 1, load(values), load(values + kLanes));
  }
  tile.save(m.sums, m.stride);
}

// Up to kPanel queries of one K/V head. They are numbered row by row, and these begin at `first`.
template <int Vectors>
class Task {
 public:
  Task(const Attention& a, const Node* nodes, int kv_head, int first, int count)
      : a_(a), nodes_(nodes), kv_head_(kv_head), first_(first), count_(count) {
    static thread_local std::vector<float> buffer;
    begin_ = a.window ? std::max(0, a.past + 1 - a.window) : 0;
    end_ = a.past + node(count - 1) + 1;
    scores_ = scratch(buffer, size_t(end_ - begin_) * kWidth);
  }

  template <class T>
  void run(Buffer queries, const T* keys, const T* values, Buffer sinks, Buffer out) {
    const Slots<T> stored{keys, a_.key_dim}, mixed{values, a_.value_dim};
    stored.fetch_first(begin_, end_), mixed.fetch_first(begin_, end_);
    for (int q = 0; q < kWidth; ++q) {
      const int own = std::min(q, count_ - 1), window = a_.reach ? a_.reach[row(own)] : a_.window;
      const Node query = nodes_[node(own)];
      float sink = -INFINITY;
      if (sinks.data) read_floats(sinks, head(own), 1, &sink);
      const int v = q / kLanes, lane = q % kLanes;
      numbers_[v][lane] = query.number, sinks_[v][lane] = peaks_[v][lane] = sink;
      earliest_[v][lane] = window ? a_.past + query.depth + 1 - window : 0;
    }
    if constexpr (kHasPairs && std::is_same_v<T, bf16>) {
      const bool pairs = queries.dtype == Dtype::bf16 && a_.key_dim % 2 == 0;
      pairs ? score<true>(queries, stored) : score<false>(queries, stored);
    } else {
      score<false>(queries, stored);
    }
    mix(mixed, out);
  }

 private:
  static constexpr int kWidth = Vectors * kLanes;

  int group() const { return a_.heads / a_.kv_heads; }
  int head(int q) const { return kv_head_ * group() + (first_ + q) % group(); }
  int row(int q) const { return (first_ + q) / group(); }
  int node(int q) const { return a_.nodes - a_.rows + row(q); }
  size_t index(int q) const { return size_t(head(q)) * a_.head_rows + row(q); }
  float* scores(int slot) const { return scores_ + size_t(slot - begin_) * kWidth; }

  // With Pairs, a word is two bf16 and nothing is widened.
  template <bool Pairs, class T>
  void score(Buffer queries, Slots<T> keys) {
    static thread_local std::vector<float> buffer;
    const int depth = Pairs ? keys.dim / 2 : keys.dim,
              stride = Pairs ? depth : round_up(depth, kPanel);
    float *turned = scratch(buffer, depth * (kWidth + 1)), *query = turned + depth * kWidth;
    std::fill(turned, query, 0.0f);
    for (int q = 0; q < count_; ++q) {
      if (Pairs) std::memcpy(query, queries.as<bf16>() + index(q) * keys.dim, 4 * depth);
      if (!Pairs) read_floats(queries, index(q) * keys.dim, depth, query);
      for (int d = 0; d < depth; ++d) turned[d * kWidth + q] = query[d];
    }
    const int share = ceil_div<int>(kTileRows * keys.stride() * sizeof(T), depth);
    for (int first = begin_; first < end_; first += kSlots) {
      const int count = std::min(kSlots, end_ - first);
      const float* words =
          Pairs ? reinterpret_cast<const float*>(keys.at(first)) : keys.as_floats(first, count);
      for (int s = 0; s < count; s += kTileRows)
        with_height(std::min(kTileRows, count - s), [&](auto rows) {
          score_tile<rows(), Vectors, Pairs>(words + s * stride, stride, turned, depth,
                                             scores(first + s),
                                             {keys.ahead(first + s, end_), share});
        });
      finish_scores(first, first + count);
    }
  }

  // Scales, caps and masks them, and keeps each query's highest.
  void finish_scores(int first, int end) {
    const float scale = a_.scale, cap = a_.softcap;
    const bool is_masked = a_.window || a_.reach || end > a_.past;
    for (int v = 0; v < Vectors; ++v) {
      Vec peak = peaks_[v];
      float* at = scores(first) + v * kLanes;
      for (int slot = first; slot < end; ++slot, at += kWidth) {
        Vec score = load(at) * scale;
        if (cap) score = tanh(score / cap) * cap;
        if (is_masked) score = sees(v, slot) ? score : splat(-INFINITY);
        store(at, score);
        peak = max(score, peak);
      }
      peaks_[v] = peak;
    }
  }

  QUICKSET_INLINE Ints sees(int v, int slot) const {
    if (slot < a_.past) return earliest_[v] <= slot;
    const Node key = nodes_[slot - a_.past];
    return (earliest_[v] <= a_.past + key.depth) & (numbers_[v] >= key.number) &
           (numbers_[v] < key.end);
  }

  // Turns a block of scores into unnormalised weights.
  void weigh(int first, int count, Vec (&totals)[Vectors]) {
    for (int v = 0; v < Vectors; ++v) {
      Vec total = totals[v];
      const Vec peak = peaks_[v];
      float* at = scores(first) + v * kLanes;
      for (int s = 0; s < count; ++s, at += kWidth) {
        const Vec weight = exp(load(at) - peak);
        store(at, weight);
        total += weight;
      }
      totals[v] = total;
    }
  }

  template <class T>
  void mix(Slots<T> values, Buffer out) {
    static thread_local std::vector<float> buffer;
    const int stride = round_up(values.dim, kPanel);
    float* sums = scratch(buffer, count_ * stride);
    std::fill_n(sums, count_ * stride, 0.0f);
    const Tiling tiling(count_);
    const int tiles = tiling.count * stride / kPanel, bytes = kSlots * values.stride() * sizeof(T);
    Vec totals[Vectors] = {};
    for (int first = begin_; first < end_; first += kSlots) {
      const int count = std::min(kSlots, end_ - first);
      weigh(first, count, totals);
      const auto add = [&]<class V>(const V* block) {
        Prefetcher ahead{values.ahead(first, end_),
                         ceil_div<int>(64 * bytes, tiles * kSlots * kPanel * sizeof(V))};
        for (int t = 0, q = 0; t < tiling.count; q += tiling.height(t++))
          for (int d = 0; d < stride; d += kPanel, ahead.next += bytes / tiles) {
            const Mixing m{sums + q * stride + d, scores(first) + q, count, kWidth, stride, ahead};
            with_height(tiling.height(t), [&](auto rows) { mix_tile<rows()>(m, block + d); });
          }
      };
      if constexpr (std::is_same_v<T, int8_t>)
        add(values.as_floats(first, count));
      else
        stride == values.dim ? add(values.at(first)) : add(values.as_floats(first, count));
    }
    for (int v = 0; v < Vectors; ++v) totals[v] += exp(sinks_[v] - peaks_[v]);
    for (int q = 0; q < count_; ++q, sums += stride) {
      const float total = totals[q / kLanes][q % kLanes];
      for (int d = 0; d < stride; ++d) sums[d] /= total;
      write_floats(sums, values.dim, out, index(q) * values.dim);
    }
  }

  const Attention& a_;
  const Node* nodes_;
  const int kv_head_, first_, count_;
  int begin_, end_;  // the slots that any of them sees
  float* scores_;    // [slot][query]
  Ints numbers_[Vectors], earliest_[Vectors];
  Vec sinks_[Vectors], peaks_[Vectors];
};

template <class T>
void attend(const Attention& a, const Node* nodes, int kv_head, int first, int count,
            Buffer queries, const T* keys, const T* values, Buffer sinks, Buffer out) {
  with_value<1, 2>(ceil_div(count, kLanes), [&](auto vectors) {
    Task<vectors()>(a, nodes, kv_head, first, count).run(queries, keys, values, sinks, out);
  });
}

}  // namespace

void attention(const Attention& a, Buffer queries, Buffer keys, Buffer values, Buffer sinks,
               Buffer out) {
  const std::vector<Node> nodes = numbered(a.parents, a.nodes);
  const int per_head = a.rows * a.heads / a.kv_heads;
  const int size = a.kv_heads * ceil_div(per_head, kPanel) < thread_count() ? kLanes : kPanel;
  const int parts = ceil_div(per_head, size);
  const size_t work = size_t(a.rows) * a.heads * (a.past + a.nodes) * a.key_dim;
  const auto run = [&]<class T>(T) {
    const Slots<T> all_keys{keys.as<T>(), a.key_dim}, all_values{values.as<T>(), a.value_dim};
    parallel_for(a.kv_heads * parts, work, [&](int task) {
      const int kv_head = task / parts, first = task % parts * size, slot = kv_head * a.capacity;
      attend(a, nodes.data(), kv_head, first, std::min(size, per_head - first), queries,
             all_keys.at(slot), all_values.at(slot), sinks, out);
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
  constexpr int kRowsPerTask = 384;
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
    const Node root;
    const Attention a{.heads = t.count,
                      .kv_heads = 1,
                      .key_dim = dim,
                      .value_dim = dim,
                      .rows = 1,
                      .head_rows = 1,
                      .capacity = t.length,
                      .past = t.length - 1,
                      .nodes = 1,
                      .scale = 1 / std::sqrt(float(dim))};
    for (int first = 0; first < t.count; first += kPanel)
      attend(a, &root, 0, first, std::min(kPanel, t.count - first), {q}, k, v, {}, {mixed});
    for (int r = 0; r < t.count; ++r)
      write_floats(mixed + r * dim, dim, out, t.start + (t.first + r) * stride);
  });
}

}  // namespace quickset
