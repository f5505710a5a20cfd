// Vectors as wide as the CPU has: AVX-512, AVX2, or four lanes that any compiler can lower.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels.h"

#if defined(__AVX512F__) && defined(__AVX512BW__)
#define QUICKSET_AVX512
#include <immintrin.h>
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define QUICKSET_AVX2
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(QUICKSET_AVX512) && defined(__AVX512BF16__)
#define QUICKSET_BF16_DOT
#endif

#define QUICKSET_INLINE inline __attribute__((always_inline))

namespace quickset {

#if defined(QUICKSET_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(QUICKSET_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

enum class bf16 : uint16_t {};
enum class f16 : uint16_t {};

// Calls body with a value of the C++ type that stands for dtype.
template <class Body>
QUICKSET_INLINE void with_type(Dtype dtype, Body body) {
  if (dtype == Dtype::bf16) return body(bf16{});
  if (dtype == Dtype::f16) return body(f16{});
  body(float{});
}

template <class Int>
constexpr Int ceil_div(Int n, int unit) {
  return (n + unit - 1) / unit;
}

template <class Int>
constexpr Int round_up(Int n, int unit) {
  return ceil_div(n, unit) * unit;
}

template <class V>
QUICKSET_INLINE V read(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

QUICKSET_INLINE Vec splat(float x) { return x - Vec{}; }

QUICKSET_INLINE Ints lane_numbers() {
  Ints numbers{};
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

QUICKSET_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(QUICKSET_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(QUICKSET_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

QUICKSET_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }

QUICKSET_INLINE float lane_sum(Vec v) {
#if defined(QUICKSET_AVX512)
  return _mm512_reduce_add_ps(v);
#elif defined(QUICKSET_AVX2)
  const __m128 half = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
  return (half[0] + half[2]) + (half[1] + half[3]);
#else
  return (v[0] + v[2]) + (v[1] + v[3]);
#endif
}

QUICKSET_INLINE float lane_max(Vec v) {
#if defined(QUICKSET_AVX512)
  return _mm512_reduce_max_ps(v);
#else
#if defined(QUICKSET_AVX2)
  v = max(v, _mm256_permute2f128_ps(v, v, 1));
#endif
  return std::max(std::max(v[0], v[1]), std::max(v[2], v[3]));
#endif
}

QUICKSET_INLINE Words widen(const void* from) {
#if defined(QUICKSET_AVX512)
  return Words(_mm512_cvtepu16_epi32(read<__m256i>(from)));
#elif defined(QUICKSET_AVX2)
  return Words(_mm256_cvtepu16_epi32(read<__m128i>(from)));
#else
  return __builtin_convertvector(read<Halves>(from), Words);
#endif
}

QUICKSET_INLINE void store_narrow(void* to, Words words) {
  const Halves halves = __builtin_convertvector(words, Halves);
  std::memcpy(to, &halves, sizeof halves);
}

using UnalignedVec = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

QUICKSET_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
QUICKSET_INLINE Vec load(const bf16* from) { return Vec(widen(from) << 16); }

QUICKSET_INLINE Vec load(const f16* from) {
#if defined(QUICKSET_AVX512)
  return _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(QUICKSET_AVX2)
  return _mm256_cvtph_ps(read<__m128i>(from));
#else
  // Multiplying moves the exponent from a bias of 15 to one of 127, subnormals included.
  const Words half = widen(from), magnitude = (half & 0x7fff) << 13;
  const Words finite = Words(Vec(magnitude) * 0x1p112f);
  return Vec((half & 0x8000) << 16 | (magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite));
#endif
}

QUICKSET_INLINE Vec load(const void* from, Dtype dtype, int index) {
  if (dtype == Dtype::bf16) return load(static_cast<const bf16*>(from) + index);
  if (dtype == Dtype::f16) return load(static_cast<const f16*>(from) + index);
  return load(static_cast<const float*>(from) + index);
}

// Stores round to nearest, ties to even.
QUICKSET_INLINE void store(float* to, Vec v) { *reinterpret_cast<UnalignedVec*>(to) = v; }

QUICKSET_INLINE void store(bf16* to, Vec v) {
  const Words bits = Words(v), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_narrow(to, v == v ? rounded : Words{} + 0x7fc0);
}

QUICKSET_INLINE void store(f16* to, Vec v) {
#if defined(QUICKSET_AVX512)
  const __m256i halves = _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
  std::memcpy(to, &halves, sizeof halves);
#elif defined(QUICKSET_AVX2)
  const __m128i halves = _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
  std::memcpy(to, &halves, sizeof halves);
#else
  const Words bits = Words(v) & 0x7fffffff, sign = Words(v) >> 16 & 0x8000;
  const Words normal = (bits - 0x38000000 + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words subnormal = Words(Vec(bits) + 0.5f) - 0x3f000000;  // the addition does the rounding
  const Words beyond = bits > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  store_narrow(to, sign | (bits >= 0x47800000 ? beyond : bits < 0x38800000 ? subnormal : normal));
#endif
}

// The ragged end of a row goes through the same vector code as the rest, padded with zeros.
template <class T>
QUICKSET_INLINE Vec load(const T* from, ptrdiff_t available) {
  if (available >= kLanes) return load(from);
  T padded[kLanes] = {};
  if (available > 0) std::memcpy(padded, from, available * sizeof(T));
  return load(padded);
}

template <class T>
QUICKSET_INLINE void store(T* to, Vec v, ptrdiff_t room) {
  if (room >= kLanes) return store(to, v);
  T padded[kLanes];
  store(padded, v);
  if (room > 0) std::memcpy(to, padded, room * sizeof(T));
}

template <class From, class To>
QUICKSET_INLINE void convert(const From* from, To* to, int count) {
  for (int i = 0; i < count; i += kLanes) store(to + i, load(from + i, count - i), count - i);
}

inline void read_floats(Buffer from, size_t start, int count, float* to) {
  with_type(from.dtype, [&]<class T>(T) { convert(from.as<T>() + start, to, count); });
}

inline void write_floats(const float* from, int count, Buffer to, size_t start) {
  with_type(to.dtype, [&]<class T>(T) { convert(from, to.as<T>() + start, count); });
}

}  // namespace quickset
