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

#if defined(QUICKSET_AVX512) || defined(QUICKSET_AVX2)
#define QUICKSET_X86
#endif

// What selects the encoding of VNNI's instructions.
#if defined(QUICKSET_AVX512) && defined(__AVX512VNNI__)
#define QUICKSET_VNNI ""
#elif defined(QUICKSET_AVX2) && defined(__AVXVNNI__)
#define QUICKSET_VNNI "%{vex%} "
#endif

#if defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
#define QUICKSET_SDOT
#ifdef __ARM_FEATURE_MATMUL_INT8
#define QUICKSET_I8MM
#endif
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
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

enum class bf16 : uint16_t {};
enum class f16 : uint16_t {};

// Calls body with a value of the C++ type that stands for dtype.
template <class Body>
QUICKSET_INLINE void with_type(Dtype dtype, Body body) {
  if (dtype == Dtype::bf16) return body(bf16{});
  if (dtype == Dtype::f16) return body(f16{});
  body(float{});
}

// Calls body with `value` as a compile-time constant, if it is one of these.
template <int... Values, class Body>
QUICKSET_INLINE void with_value(int value, Body body) {
  ((value == Values ? body(std::integral_constant<int, Values>{}) : void()), ...);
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

QUICKSET_INLINE Words widen_bytes(const void* from) {
#if defined(QUICKSET_AVX512)
  return Words(_mm512_cvtepu8_epi32(read<__m128i>(from)));
#elif defined(QUICKSET_AVX2)
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
#else
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(read<Bytes>(from), Words);
#endif
}

// The low one or two bytes of each word.
template <class T>
QUICKSET_INLINE void store_narrow(T* to, Words words) {
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  const Halves halves = __builtin_convertvector(words, Halves);
  const Bytes bytes = __builtin_convertvector(halves, Bytes);
  std::memcpy(to, sizeof(T) == 1 ? static_cast<const void*>(&bytes) : &halves, kLanes * sizeof(T));
}

// Each byte, below 16, becomes that entry of the table.
QUICKSET_INLINE Words look_up(const uint8_t (&table)[16], Words bytes) {
#if defined(QUICKSET_AVX512)
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), __m512i(bytes)));
#elif defined(QUICKSET_AVX2)
  return Words(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), __m256i(bytes)));
#elif defined(__aarch64__)
  return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(bytes)));
#else
  uint8_t entries[sizeof bytes];
  for (size_t i = 0; i < sizeof bytes; ++i) entries[i] = table[bytes[i / 4] >> i % 4 * 8 & 15];
  return read<Words>(entries);
#endif
}

using UnalignedVec = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

QUICKSET_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
QUICKSET_INLINE Vec load(const bf16* from) { return Vec(widen(from) << 16); }

QUICKSET_INLINE Vec load(const int8_t* from) {
#if defined(QUICKSET_AVX512)
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(read<__m128i>(from)));
#elif defined(QUICKSET_AVX2)
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
#else
  return __builtin_convertvector(Ints(widen_bytes(from) << 24) >> 24, Vec);
#endif
}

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
