// A few rows times a matrix in GGUF's blocks. A threadgroup makes 8 outputs for up to 8 rows, and
// its GROUPS SIMD-groups share the inputs. A row's sums never depend on the other rows.
//
//   blocks [experts, OUTPUTS, INPUTS / 16 / PARTS * BYTES]    x [.., INPUTS]    y [rows, OUTPUTS]
//   With ROUTED, a threadgroup has one row: row i takes x[i / fan] and the matrix experts[i].

constexpr int CHUNKS = INPUTS / 16;
const int lane = int(thread_index_in_simdgroup);
const int group = int(simdgroup_index_in_threadgroup);
const int first = int(thread_position_in_grid.z) * (ROUTED ? 1 : 8);
const int last = ROUTED ? first : metal::min(first + 7, rows - 1);
const int output = 8 * int(thread_position_in_grid.y) + tile_row(lane);
const int column = tile_column(lane);
threadgroup float partial[GROUPS * 64];

const ulong expert = ROUTED ? ulong(experts[first]) : 0ul;
const ulong stored = expert * OUTPUTS + ulong(metal::min(output, OUTPUTS - 1));
const device uint8_t* own = blocks + stored * (CHUNKS / PARTS * BYTES);
const int left = metal::min(first + column, last) / fan * INPUTS;
const int right = metal::min(first + column + 1, last) / fan * INPUTS;

// A step takes 64 inputs, as eight products of tiles. Product j has every eighth input from j on.
float2 sums = float2(0.0f, 0.0f);
for (int step = group; 4 * step < CHUNKS; step += GROUPS) {
  const int chunk = 4 * step + column / 2;
  float weights[16] = {0.0f};
  if (chunk < CHUNKS) {
    decode<TYPE, PARTS, BYTES>(weights, own, chunk);
  }
  const int start = metal::min(64 * step + 8 * tile_row(lane), INPUTS - 8);
  UNROLL
  for (int four = 0; four < 8; four += 4) {
    const float4 a = read_four<INPUTS>(x + left, start + four);
    const float4 b = read_four<INPUTS>(x + right, start + four);
    UNROLL
    for (int j = 0; j < 4; j++) {
      const float2 tile = float2(weights[four + j], weights[8 + four + j]);
      sums = multiply_add(tile, float2(a[j], b[j]), sums);
    }
  }
}

partial[64 * group + 2 * lane] = sums[0];
partial[64 * group + 2 * lane + 1] = sums[1];
threadgroup_barrier(metal::mem_flags::mem_threadgroup);
if (group < 2 && output < OUTPUTS && first + column + group <= last) {
  float sum = 0.0f;
  for (int other = 0; other < GROUPS; other++) {
    sum += partial[64 * other + 2 * lane + group];
  }
  y[(first + column + group) * OUTPUTS + output] = static_cast<T>(sum);
}
