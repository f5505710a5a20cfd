// The two steps of a recurrent layer in which a row depends on its ancestors.
#include "functions.h"
#include "threads.h"
#include "tile.h"

namespace quickset {
namespace {

constexpr int kTogether = 4;  // rows of a state, so that their sums do not wait for each other

// The one update of the state's rows [kTogether][width], so that prefill, verify and fold all give
// the same bits. It shows `seen` each part of each new row.
template <class Seen>
QUICKSET_INLINE void advance(const float* from, float g, const float* u, const float* k, int width,
                             float* to, Seen seen) {
  Vec updates[kTogether];
  QUICKSET_UNROLL for (int r = 0; r < kTogether; ++r) updates[r] = splat(u[r]);
  for (int d = 0; d < width; d += kLanes) {
    const Vec key = load(k + d);
    QUICKSET_UNROLL for (int r = 0; r < kTogether; ++r) {
      const Vec part = fma(updates[r], key, load(from + r * width + d) * g);
      store(to + r * width + d, part);
      seen(r, d, part);
    }
  }
}

// A node takes over its parent's place for a state if it is the last child, so a chain needs one.
std::vector<int> places_of(const int32_t* parents, int nodes) {
  std::vector<int> last_child(nodes + 1),
      places(nodes + 1);  // the history is at 0, and node i at i + 1
  for (int i = 0; i < nodes; ++i) last_child[parents[i] + 1] = i;
  for (int i = 0, used = 0; i < nodes; ++i)
    places[i + 1] = last_child[parents[i] + 1] == i ? places[parents[i] + 1] : ++used;
  return places;
}

}  // namespace

void convolve(Buffer x, Buffer history, Buffer weight, Buffer bias, const int32_t* parents,
              int nodes, int channels, int kernel_size, Buffer out) {
  with_type(out.dtype, [&]<class T>(T) {
    parallel_for(
        ceil_div(channels, kLanes), size_t(nodes) * channels * kernel_size, [&](int block) {
          static thread_local std::vector<float> buffer;
          const int first = block * kLanes, width = std::min(kLanes, channels - first);
          float *by_channel = scratch(buffer, 2 * kernel_size * kLanes),
                *by_lag = by_channel + kernel_size * kLanes;
          read_floats(weight, size_t(first) * kernel_size, width * kernel_size, by_channel);
          for (int c = 0; c < kLanes; ++c)
            for (int at = 0; at < kernel_size; ++at)
              by_lag[at * kLanes + c] = by_channel[c * kernel_size + at];

          for (int node = 0; node < nodes; ++node) {
            Vec sum = bias.data ? load(bias.as<T>() + first, width) : Vec{};
            // Rows below 0 count back through the history.
            for (int at = kernel_size - 1, row = node; at >= 0; --at) {
              const T* input = row >= 0
                                   ? x.as<T>() + size_t(row) * channels
                                   : history.as<T>() + size_t(kernel_size - 1 + row) * channels;
              sum = fma(load(input + first, width), load(by_lag + at * kLanes), sum);
              row = row >= 0 ? parents[row] : row - 1;
            }
            store(out.as<T>() + size_t(node) * channels + first, silu(sum), width);
          }
        });
  });
}

// The rows of a head's state do not interact, so a few go through the whole tree on their own. Only
// those are ever held for several nodes.
void recur(const Recurrence& a, float* state, Buffer y, float* u) {
  const int width = round_up(a.key_dim, kLanes), steps = a.path_length + a.nodes;
  const std::vector<int> places = places_of(a.parents, a.nodes);
  const int block = kTogether * width, held = std::ranges::max(places) + 1;
  parallel_for(a.heads, size_t(a.heads) * a.value_dim * a.key_dim * steps, [&](int head) {
    static thread_local std::vector<float> buffer;
    const size_t size = size_t(steps + a.nodes) * width + held * block +
                        2 * size_t(steps) * a.value_dim + kTogether;
    float* old_keys = scratch(buffer, size);
    std::fill_n(old_keys, size, 0.0f);
    float *keys = old_keys + a.path_length * width, *queries = keys + a.nodes * width;
    float *rows = queries + a.nodes * width, *old_us = rows + held * block;
    float *us = old_us + a.path_length * a.value_dim, *ys = us + a.nodes * a.value_dim;
    const auto gather = [&](Records from, size_t node, int i, float* keys, float* us) {
      const size_t key_head = node * a.key_heads + head / (a.heads / a.key_heads);
      read_floats(from.k, key_head * a.key_dim, a.key_dim, keys + i * width);
      std::copy_n(from.u + (node * a.heads + head) * a.value_dim, a.value_dim,
                  us + i * a.value_dim);
      return key_head;
    };
    for (int i = 0; i < a.path_length; ++i) gather(a.pending, a.path[i], i, old_keys, old_us);
    for (int i = 0; i < a.nodes; ++i)
      read_floats(a.q, gather(a.tree, i, i, keys, us) * a.key_dim, a.key_dim, queries + i * width);

    for (int v = 0; v < a.value_dim; v += kTogether) {
      const int count = std::min(kTogether, a.value_dim - v);
      float* stored = state + (size_t(head) * a.value_dim + v) * a.key_dim;
      for (int i = 0; i < kTogether * a.key_dim; i += kLine / 4)
        __builtin_prefetch(stored + 4 * kTogether * a.key_dim + i, 1);
      for (int r = 0; r < count; ++r) convert(stored + r * a.key_dim, rows + r * width, a.key_dim);
      for (int i = 0; i < a.path_length; ++i)
        advance(rows, a.pending.g[size_t(a.path[i]) * a.heads + head], old_us + i * a.value_dim + v,
                old_keys + i * width, width, rows, [](int, int, Vec) {});
      for (int r = 0; r < count && a.path_length; ++r)
        convert(rows + r * width, stored + r * a.key_dim, a.key_dim);

      for (int i = 0; i < a.nodes; ++i) {
        const float *parent = rows + places[a.parents[i] + 1] * block, *key = keys + i * width;
        const float *query = queries + i * width, g = a.tree.g[size_t(i) * a.heads + head];
        float* updates = us + i * a.value_dim + v;
        Vec known[kTogether] = {}, read[kTogether] = {};
        if (a.beta) {
          for (int d = 0; d < width; d += kLanes)
            QUICKSET_UNROLL for (int r = 0; r < kTogether; ++r) known[r] =
                fma(load(parent + r * width + d), load(key + d), known[r]);
          const float beta = a.beta[size_t(i) * a.heads + head];
          QUICKSET_UNROLL for (int r = 0; r < kTogether; ++r) if (r < count) updates[r] =
              beta * (updates[r] - g * lane_sum(known[r]));
        }
        advance(parent, g, updates, key, width, rows + places[i + 1] * block,
                [&](int r, int d, Vec part) { read[r] = fma(part, load(query + d), read[r]); });
        QUICKSET_UNROLL for (int r = 0; r < kTogether; ++r) if (r < count)
            ys[i * a.value_dim + v + r] = lane_sum(read[r]);
      }
    }
    for (int i = 0; i < a.nodes; ++i) {
      const size_t start = (size_t(i) * a.heads + head) * a.value_dim;
      std::copy_n(us + i * a.value_dim, a.value_dim, u + start);
      write_floats(ys + i * a.value_dim, a.value_dim, y, start);
    }
  });
}

}  // namespace quickset
