// exp, log and softmax on vectors, accurate to a few units in the last place.
#pragma once

#include "simd.h"

namespace quickset {

constexpr float kLn2 = 0.693147181f;

// x = n ln 2 + r with |r| <= ln 2 / 2, so exp x = 2^n exp r, and a short series gives exp r.
QUICKSET_INLINE Vec exp(Vec x) {
  constexpr float kRounder = 0x1.8p23f, kLn2Head = 0x1.63p-1f, kLn2Tail = -2.12194440e-4f;
  const Vec bounded = x > 88.0f ? splat(88.0f) : x;
  const Vec shifted = fma(bounded, splat(1 / kLn2), splat(kRounder)), n = shifted - kRounder;
  const Vec r = fma(n, splat(-kLn2Tail), fma(n, splat(-kLn2Head), bounded));
  Vec series = splat(1.0f / 720);
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = fma(series, r, splat(term));
  // Tiny results become zero well before they, or their products, turn subnormal and slow.
  return x < -60.0f ? Vec{} : series * Vec((Words(shifted) + 127) << 23);
}

QUICKSET_INLINE Vec silu(Vec x) { return x / (exp(-x) + 1.0f); }

QUICKSET_INLINE Vec tanh(Vec x) { return 1.0f - 2.0f / (exp(x + x) + 1.0f); }

// x Phi(x), with the normal tail by Abramowitz and Stegun's 7.1.26, which is within 1e-7.
QUICKSET_INLINE Vec gelu(Vec x) {
  const Vec size = max(x, -x), t = 1.0f / fma(size, splat(0.231641888f), splat(1));
  Vec series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    series = fma(series, t, splat(term));
  return max(x, Vec{}) - 0.5f * size * series * t * exp(-0.5f * x * x);
}

QUICKSET_INLINE Vec gelu_tanh(Vec x) {
  return x / (exp(-1.59576912f * (x + 0.044715f * x * x * x)) + 1.0f);
}

// log((1 + s) / (1 - s)) for |s| < 0.18.
QUICKSET_INLINE Vec log_ratio(Vec s) {
  Vec series = splat(2.0f / 9);
  for (float term : {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) series = fma(series, s * s, splat(term));
  return series * s;
}

// For positive, normal x = 2^n m, with m between sqrt(1/2) and sqrt(2).
QUICKSET_INLINE Vec log(Vec x) {
  const Ints n = (Ints(x) - 0x3f3504f3) >> 23;
  const Vec m = Vec(Ints(x) - (n << 23));
  return fma(__builtin_convertvector(n, Vec), splat(kLn2), log_ratio((m - 1.0f) / (m + 1.0f)));
}

inline float max_of(const float* x, int count) {
  Vec best = splat(-INFINITY);
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) best = max(load(x + i), best);
  if (i < count) best = lane_numbers() < count - i ? max(load(x + i, count - i), best) : best;
  return lane_max(best);
}

// Writes exp((x - peak) * scale) and returns its sum. x and out may be the same.
inline float exponentiate(const float* x, int count, float peak, float scale, float* out) {
  Vec sum{};
  for (int i = 0; i < count; i += kLanes) {
    const Vec e = exp((load(x + i, count - i) - peak) * scale);
    sum += lane_numbers() < count - i ? e : Vec{};
    store(out + i, e, count - i);
  }
  return lane_sum(sum);
}

}  // namespace quickset
