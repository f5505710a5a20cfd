// The part of Metal's library that the kernels use. It is as strict as Metal where C++ allows:
// no implicit bfloat, no mixed min or max, no pointer that changes address space, no C library.
#pragma once

#include "runtime.h"

using uint = unsigned;
using ushort = unsigned short;
using ulong = unsigned long;

#define INFINITY __builtin_inff()

template <typename T, typename From>
T as_type(From x) { return __builtin_bit_cast(T, x); }

struct bfloat16_t {
  uint16_t bits;
  bfloat16_t() = default;
  explicit bfloat16_t(float x) {
    const uint32_t wide = __builtin_bit_cast(uint32_t, x);
    bits = x != x ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};

#ifdef __aarch64__
using float16_t = __fp16;
#else
using float16_t = _Float16;
#endif

namespace shim {

enum Space { in_device, in_constant, in_threadgroup };

// Stands for every pointer that has an address space. It knows its buffer, and checks each access.
template <typename T, Space space>
struct Pointer {
  Buffer buffer;
  ptrdiff_t offset = 0;  // bytes

  operator Pointer<const T, space>() const { return {buffer, offset}; }
  Pointer operator+(ptrdiff_t n) const { return {buffer, offset + n * ptrdiff_t(sizeof(T))}; }
  void operator+=(ptrdiff_t n) { *this = *this + n; }
  T& operator[](ptrdiff_t n) const { return *(*this + n); }
  T& operator*() const {
    if (offset < 0 || offset + sizeof(T) > buffer.bytes) fail("an access out of range");
    if (offset % sizeof(T)) fail("a misaligned access");
    return *reinterpret_cast<T*>(buffer.data + offset);
  }
};

template <typename T, Space space, typename From>
Pointer<T, space> pointer_cast(Pointer<From, space> from) {
  return {from.buffer, from.offset};
}

}  // namespace shim

namespace metal {

template <typename T, int N>
struct vec {
  T at[N];
  vec() = default;
  explicit vec(T all) {
    for (T& x : at) x = all;
  }
  vec(T x, T y) requires(N == 2) : at{x, y} {}
  vec(T x, T y, T z, T w) requires(N == 4) : at{x, y, z, w} {}
  template <typename From>
  explicit vec(vec<From, N> from) {
    for (int i = 0; i < N; i++) at[i] = T(from.at[i]);
  }
  T operator[](int i) const { return at[i]; }
  void operator*=(T factor) {
    for (T& x : at) x *= factor;
  }
};
using float2 = vec<float, 2>;
using float4 = vec<float, 4>;

template <typename T>
T min(T a, T b) { return b < a ? b : a; }
template <typename T>
T max(T a, T b) { return a < b ? b : a; }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float exp(float x) { return __builtin_expf(x); }
inline float log(float x) { return __builtin_logf(x); }
inline bool isnan(float x) { return x != x; }
namespace fast { using metal::exp; }
namespace precise { using metal::exp, metal::log; }

enum class mem_flags { mem_none, mem_device, mem_threadgroup };
inline void threadgroup_barrier(mem_flags, int line = __builtin_LINE()) { shim::barrier(line); }

template <typename T>
concept Float = __is_same(T, float);

float simd_shuffle_xor(Float auto x, ushort mask, int line = __builtin_LINE()) {
  return shim::exchange({x}, line)[shim::lane() ^ mask].values[0];
}

// In the order of an ascending butterfly, as on Apple's GPUs.
float simd_sum(Float auto x, int line = __builtin_LINE()) {
  const shim::Posted* lanes = shim::exchange({x}, line);
  float sums[shim::kLanes];
  for (int i = 0; i < shim::kLanes; i++) sums[i] = lanes[i].values[0];
  for (int n = shim::kLanes / 2; n; n /= 2)
    for (int i = 0; i < n; i++) sums[i] = sums[2 * i] + sums[2 * i + 1];
  return sums[0];
}

template <typename T>
  requires(Float<T> || __is_same(T, int))
T reduce_lanes(T x, T (*pick)(T, T), int line) {
  const shim::Posted* lanes = shim::exchange({as_type<float>(x)}, line);
  for (int i = 0; i < shim::kLanes; i++) x = pick(x, as_type<T>(lanes[i].values[0]));
  return x;
}
template <typename T>
T simd_max(T x, int line = __builtin_LINE()) { return reduce_lanes(x, max<T>, line); }
template <typename T>
T simd_min(T x, int line = __builtin_LINE()) { return reduce_lanes(x, min<T>, line); }

struct simdgroup_float8x8 {
  float2 mine;
  float2& thread_elements() { return mine; }
};

// The lane that holds each row's pairs of columns. A test compares it with MLX's own headers.
constexpr int kHolder[8][4] = {{0, 1, 8, 9},     {2, 3, 10, 11},   {4, 5, 12, 13},   {6, 7, 14, 15},
                               {16, 17, 24, 25}, {18, 19, 26, 27}, {20, 21, 28, 29}, {22, 23, 30, 31}};

inline void simdgroup_multiply_accumulate(simdgroup_float8x8& d, simdgroup_float8x8 a,
                                          simdgroup_float8x8 b, simdgroup_float8x8 c,
                                          int line = __builtin_LINE()) {
  const shim::Posted* lanes = shim::exchange({a.mine[0], a.mine[1], b.mine[0], b.mine[1]}, line);
  const int lane = shim::lane();
  int place = 0;
  while (kHolder[place / 4][place % 4] != lane) place++;
  for (int k = 0; k < 8; k++)
    for (int i = 0; i < 2; i++)
      c.mine.at[i] += lanes[kHolder[place / 4][k / 2]].values[k % 2] *
                      lanes[kHolder[k][place % 4]].values[2 + i];
  d = c;
}

}  // namespace metal

using namespace metal;
