// The two steps of a recurrent layer in which a row depends on its ancestors.
#include "functions.h"
#include "threads.h"

namespace quickset {
namespace {

// The one update of a row of the state, so that prefill, verify and fold all give the same bits.
QUICKSET_INLINE void advance(const float* from, float g, float u, const float* k, int width,
                             float* to) {
  for (int d = 0; d < width; d += kLanes)
    store(to + d, fma(splat(u), load(k + d), load(from + d) * g));
}

QUICKSET_INLINE float dot(const float* a, const float* b, int width) {
  Vec sum{};
  for (int d = 0; d < width; d += kLanes) sum = fma(load(a + d), load(b + d), sum);
  return lane_sum(sum);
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

// The rows of a head's state do not interact, so each goes through the whole tree on its own. Only
// that one row is ever held for every node.
void recur(const Recurrence& a, float* state, Buffer y, float* u) {
  const int width = round_up(a.key_dim, kLanes), steps = a.path_length + a.nodes;
  parallel_for(a.heads, size_t(a.heads) * a.value_dim * a.key_dim * steps, [&](int head) {
    static thread_local std::vector<float> buffer;
    const size_t size = size_t(steps + 2 * a.nodes + 1) * width + size_t(a.nodes) * a.value_dim;
    float* old_keys = scratch(buffer, size);
    std::fill_n(old_keys, size, 0.0f);
    float *keys = old_keys + a.path_length * width, *queries = keys + a.nodes * width;
    float *root = queries + a.nodes * width, *rows = root + width, *ys = rows + a.nodes * width;
    const auto widen = [&](Buffer from, int node, float* to) {
      const size_t key_head = size_t(node) * a.key_heads + head / (a.heads / a.key_heads);
      read_floats(from, key_head * a.key_dim, a.key_dim, to);
    };
    for (int i = 0; i < a.path_length; ++i) widen(a.pending.k, a.path[i], old_keys + i * width);
    for (int i = 0; i < a.nodes; ++i) {
      widen(a.tree.k, i, keys + i * width);
      widen(a.q, i, queries + i * width);
    }

    for (int v = 0; v < a.value_dim; ++v) {
      const size_t start = (size_t(head) * a.value_dim + v) * a.key_dim;
      std::copy_n(a.state + start, a.key_dim, root);
      for (int i = 0; i < a.path_length; ++i) {
        const size_t at = size_t(a.path[i]) * a.heads + head;
        advance(root, a.pending.g[at], a.pending.u[at * a.value_dim + v], old_keys + i * width,
                width, root);
      }
      std::copy_n(root, a.key_dim, state + start);
      for (int i = 0; i < a.nodes; ++i) {
        const size_t at = size_t(i) * a.heads + head;
        const float *parent = rows + a.parents[i] * width, *key = keys + i * width;
        float update = a.tree.u[at * a.value_dim + v];
        if (a.beta) update = a.beta[at] * (update - a.tree.g[at] * dot(parent, key, width));
        advance(parent, a.tree.g[at], update, key, width, rows + i * width);
        u[at * a.value_dim + v] = update;
        ys[i * a.value_dim + v] = dot(rows + i * width, queries + i * width, width);
      }
    }
    for (int i = 0; i < a.nodes; ++i)
      write_floats(ys + i * a.value_dim, a.value_dim, y,
                   (size_t(i) * a.heads + head) * a.value_dim);
  });
}

}  // namespace quickset
