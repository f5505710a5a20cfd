// Rows of GGUF's blocks as floats. One thread for each 16 weights.
//
//   blocks [outputs, INPUTS / 16 / PARTS * BYTES]    ids [rows]    weights [rows, INPUTS]

constexpr int CHUNKS = INPUTS / 16;
const int chunk = int(thread_position_in_grid.x);
const ulong row = ulong(thread_position_in_grid.y);

float decoded[16];
decode<TYPE, PARTS, BYTES>(decoded, blocks + ulong(ids[row]) * (CHUNKS / PARTS * BYTES), chunk);
UNROLL
for (int i = 0; i < 16; i++) {
  weights[row * INPUTS + 16 * chunk + i] = static_cast<T>(decoded[i]);
}
