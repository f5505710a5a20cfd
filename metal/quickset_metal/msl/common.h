// Comes before every kernel. A .metal file here is a function body: its launcher names the
// template values and the buffers, and MLX writes the signature.

// An array stays in registers only if every index into it is known when it is compiled.
#define UNROLL _Pragma("clang loop unroll(full)")

// Below any real score, yet finite, so that the difference of two is never NaN.
#define NO_SCORE (-1e30f)

// A lane's WIDTH elements of a vector of SIZE, with zeros beyond its end.
template <int WIDTH, int SIZE, typename T>
inline void read_share(thread float* share, const device T* source, int lane) {
  UNROLL
  for (int i = 0; i < WIDTH; i++) {
    const int at = lane * WIDTH + i;
    share[i] = (SIZE % 32 == 0 || at < SIZE) ? static_cast<float>(source[at]) : 0.0f;
  }
}

// Four elements from `at`, a multiple of 4, or zeros beyond the end of a vector of SIZE.
template <int SIZE, typename T>
inline float4 read_four(const device T* source, int at) {
  if (SIZE % 32 != 0 && at >= SIZE) {
    return float4(0.0f);
  }
  return float4(*reinterpret_cast<const device metal::vec<T, 4>*>(source + at));
}

// The same from an 8-bit slot: SIZE signed bytes, and then a float scale for each 64.
template <int SIZE>
inline float4 read_four(const device uint* source, int at) {
  if (SIZE % 32 != 0 && at >= SIZE) {
    return float4(0.0f);
  }
  const uint word = source[at / 4] ^ 0x80808080u;  // each byte plus 128
  const float scale = as_type<float>(uint(source[SIZE / 4 + at / 64]));
  return float4(
      (float(word & 255u) - 128.0f) * scale, (float((word >> 8) & 255u) - 128.0f) * scale,
      (float((word >> 16) & 255u) - 128.0f) * scale, (float(word >> 24) - 128.0f) * scale);
}

// The slot of the key at a position, along one path through a tree. -1 if there is none to be seen.
inline int slot_of(
    int position, int first, int dropped, int past, const device int* path, int levels) {
  const int depth = position - dropped - past;
  if (position < first || depth >= levels) {
    return -1;
  }
  if (depth < 0) {
    return position - dropped;
  }
  const int node = path[depth];
  return node < 0 ? -1 : past + node;
}

// A SIMD-group holds an 8x8 matrix as two neighbours of one row in each lane. This is where they
// lie. MLX's own matmul depends on the same layout.
inline int tile_row(int lane) {
  return ((lane >> 2) & 4) | ((lane >> 1) & 3);
}

inline int tile_column(int lane) {
  return ((lane >> 1) & 4) | ((lane << 1) & 2);
}

// The four lanes of a row differ in bits 0 and 3.
inline float row_max(float x) {
  const float pair = metal::max(x, metal::simd_shuffle_xor(x, ushort(1)));
  return metal::max(pair, metal::simd_shuffle_xor(pair, ushort(8)));
}

inline float row_sum(float x) {
  const float pair = x + metal::simd_shuffle_xor(x, ushort(1));
  return pair + metal::simd_shuffle_xor(pair, ushort(8));
}

inline metal::simdgroup_float8x8 as_tile(float2 mine) {
  metal::simdgroup_float8x8 tile;
  reinterpret_cast<thread float2&>(tile.thread_elements()) = mine;
  return tile;
}

// This lane's part of a b + c. All lanes must call it together.
inline float2 multiply_add(float2 a, float2 b, float2 c) {
  metal::simdgroup_float8x8 left = as_tile(a);
  metal::simdgroup_float8x8 right = as_tile(b);
  metal::simdgroup_float8x8 addend = as_tile(c);
  metal::simdgroup_float8x8 result;
  simdgroup_multiply_accumulate(result, left, right, addend);
  return reinterpret_cast<thread float2&>(result.thread_elements());
}

// A token's place among a row's scores. Of equal scores, the lower id ranks first.
#define NO_ID 0x7fffffff

struct Ranked {
  float value;
  int id;
};

inline bool ranks_before(Ranked a, Ranked b) {
  return a.value > b.value || (a.value == b.value && a.id < b.id);
}

// All lanes must call it together.
inline Ranked best_of_lanes(Ranked mine) {
  const float value = metal::simd_max(mine.value);
  const Ranked best = {value, metal::simd_min(mine.value == value ? mine.id : NO_ID)};
  return best;
}

// Bits that rise as x falls. Both zeros give the same.
inline uint falling_bits(float x) {
  const uint bits = x == 0.0f ? 0u : as_type<uint>(x);
  return (bits >> 31) != 0 ? bits : bits ^ 0x7fffffffu;
}

// MurmurHash3's 32-bit finaliser.
inline uint scramble(uint h) {
  h = (h ^ (h >> 16)) * 0x85ebca6bu;
  h = (h ^ (h >> 13)) * 0xc2b2ae35u;
  return h ^ (h >> 16);
}
