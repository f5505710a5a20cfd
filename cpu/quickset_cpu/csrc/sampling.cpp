// The vocabulary-sized half of sampling. The engine's reference ops state the rules.
#include "functions.h"
#include "threads.h"

namespace quickset {
namespace {

QUICKSET_INLINE Words mix(Words h) {
  h = (h ^ h >> 16) * 0x85ebca6b;
  h = (h ^ h >> 13) * 0xc2b2ae35;
  return h ^ h >> 16;
}

QUICKSET_INLINE Vec gumbel(Words ids, const uint32_t* key) {
  const Words bits = mix(mix(ids ^ key[0]) + key[1]);
  const Vec u = (__builtin_convertvector(Ints(bits >> 1), Vec) + 0.5f) * (0x1p-31f - 0x1p-55f);
  // -log(1 - u), without forming 1 - u where u is small: those are the draws that win.
  return -log(u < 0.25f ? log_ratio(u / (2.0f - u)) : -log(1.0f - u));
}

// Higher scores first, and the lower id among equals.
auto by_rank(const float* scores) {
  return [=](int a, int b) { return scores[a] > scores[b] || (scores[a] == scores[b] && a < b); };
}

// The ids of the best `count` scores, in rank order.
void best_of(const float* scores, int vocab, int count, std::vector<int>& ids) {
  const auto before = by_rank(scores);
  ids.clear();
  for (int id = 0; id < count; ++id) ids.push_back(id);
  std::make_heap(ids.begin(), ids.end(), before);
  float worst = scores[ids.front()];
  for (int id = count; id < vocab; ++id) {
    while (id % 64 == 0 && id + 64 < vocab && !(max_of(scores + id, 64) > worst)) id += 64;
    if (!(scores[id] > worst)) continue;
    std::pop_heap(ids.begin(), ids.end(), before);
    ids.back() = id;
    std::push_heap(ids.begin(), ids.end(), before);
    worst = scores[ids.front()];
  }
  std::sort_heap(ids.begin(), ids.end(), before);
}

// Sets the logits that top_k and top_p exclude to minus infinity.
void truncate(float* logits, int vocab, float peak, Sampling s) {
  static thread_local std::vector<float> buffer;
  static thread_local std::vector<int> ids;
  float* weights = scratch(buffer, vocab);
  double total = exponentiate(logits, vocab, peak, 1 / s.temperature, weights);
  if (s.top_k) {
    best_of(logits, vocab, std::min(s.top_k, vocab), ids);
    total = 0;
    for (int id : ids) total += weights[id];
  } else {
    // Tokens below this weigh less than 1 - top_p all together, so they need no sorting.
    const float least = (1 - s.top_p) * total / vocab;
    ids.clear();
    for (int id = 0; id < vocab; ++id)
      if (weights[id] >= least) ids.push_back(id);
    std::sort(ids.begin(), ids.end(), by_rank(logits));
  }
  if (ids.empty()) return;  // the logits are not numbers

  size_t kept = 1;
  for (double mass = weights[ids[0]]; kept < ids.size(); mass += weights[ids[kept++]])
    if (s.top_p < 1 && mass >= s.top_p * total) break;
  const int last = ids[kept - 1];
  const float cut = logits[last];
  for (int id = 0; id < vocab; ++id)
    logits[id] = logits[id] > cut || (logits[id] == cut && id <= last) ? logits[id] : -INFINITY;
}

}  // namespace

void perturb(Buffer logits, int rows, int vocab, const uint32_t* keys, Sampling s, float* out) {
  parallel_for(rows, size_t(rows) * vocab, [&](int r) {
    float* row = out + size_t(r) * vocab;
    read_floats(logits, size_t(r) * vocab, vocab, row);
    const float peak = max_of(row, vocab), floor = s.temperature * std::log(s.min_p);
    if (s.top_k || s.top_p < 1) truncate(row, vocab, peak, s);
    for (int id = 0; id < vocab; id += kLanes) {
      const Vec gap = load(row + id, vocab - id) - peak;
      const bool is_out = lane_max(gap) == -INFINITY;  // as most are, after top_k or top_p
      const Vec noise = is_out ? Vec{} : gumbel(Words(lane_numbers() + id), keys + 2 * r);
      store(row + id, gap >= floor ? gap + noise * s.temperature : splat(-INFINITY), vocab - id);
    }
  });
}

void top(Buffer scores, int rows, int vocab, int count, int32_t* ids, float* probabilities) {
  parallel_for(rows, size_t(rows) * vocab, [&](int r) {
    static thread_local std::vector<float> buffer;
    static thread_local std::vector<int> best;
    float* row = scratch(buffer, vocab);
    read_floats(scores, size_t(r) * vocab, vocab, row);
    best_of(row, vocab, count, best);
    const float total = exponentiate(row, vocab, row[best[0]], 1, row);
    for (int i = 0; i < count; ++i) {
      ids[r * count + i] = best[i];
      probabilities[r * count + i] = row[best[i]] / total;
    }
  });
}

}  // namespace quickset
