// Attention of 8 queries over one span of keys, by one SIMD-group, with a running softmax. The
// queries of a key head are its GROUP heads times the rows, so they share each read of K and V.
//
//   queries [heads, rows, DIM]    keys, values [kv_heads, capacity, WIDTH]    gaps [rows, nodes]
//   peaks [heads * rows, spans]: the best score    totals: the sum of exp(score - peak)
//   sums [heads * rows, spans, DIM]: the values, weighted likewise
//
// A slot is DIM elements of T, or in 8 bits WIDTH words.
// A matrix product may take the dimensions in any order. Each lane takes four that lie together.

constexpr int KEY_CHUNKS = (DIM + 31) / 32;
constexpr int VALUE_CHUNKS = (DIM + 15) / 16;
constexpr int TILES = BLOCK / 8;
const int lane = int(thread_index_in_simdgroup);
const int down = tile_row(lane);
const int across = tile_column(lane);
const int kv_head = int(thread_position_in_grid.z) / spans;
const int part = int(thread_position_in_grid.z) % spans;
const int begin = first + part * span;
const int end = metal::min(begin + span, past + nodes);

// Lanes beyond the last query repeat it, since every lane must take part in a product.
const int wanted = int(thread_position_in_grid.y) * 8 + down;
const int query = kv_head * GROUP * rows + metal::min(wanted, GROUP * rows - 1);
const device int* own_gaps = gaps + (query % rows) * nodes;
const int depth = own_gaps[0];
const device S* head_keys = keys + size_t(kv_head) * size_t(capacity) * WIDTH;
const device S* head_values = values + size_t(kv_head) * size_t(capacity) * WIDTH;

T own[KEY_CHUNKS * 8];
UNROLL
for (int i = 0; i < KEY_CHUNKS * 8; i++) {
  const int at = 32 * (i / 8) + 4 * across + i % 8;
  own[i] = static_cast<T>(at < DIM ? static_cast<float>(queries[query * DIM + at]) : 0.0f);
}
float2 weighted[VALUE_CHUNKS * 2];
UNROLL
for (int i = 0; i < VALUE_CHUNKS * 2; i++) {
  weighted[i] = float2(0.0f);
}
float peak = NO_SCORE;
float total = 0.0f;

for (int base = begin; base < end; base += BLOCK) {
  // Slots beyond the span read its last one instead, and get no weight.
  float scores[TILES * 2];
  float best = peak;
  UNROLL
  for (int tile = 0; tile < TILES; tile++) {
    const int slot = base + 8 * tile + across;
    const device S* left = head_keys + metal::min(slot, end - 1) * WIDTH;
    const device S* right = head_keys + metal::min(slot + 1, end - 1) * WIDTH;
    float2 products = float2(0.0f);
    UNROLL
    for (int chunk = 0; chunk < KEY_CHUNKS; chunk++) {
      const float4 a = read_four<DIM>(left, 32 * chunk + 4 * down);
      const float4 b = read_four<DIM>(right, 32 * chunk + 4 * down);
      UNROLL
      for (int i = 0; i < 4; i++) {
        const float2 mine = float2(
            static_cast<float>(own[8 * chunk + i]), static_cast<float>(own[8 * chunk + 4 + i]));
        products = multiply_add(mine, float2(a[i], b[i]), products);
      }
    }
    UNROLL
    for (int i = 0; i < 2; i++) {
      const int node = slot + i - past;  // negative in the history
      int gap = -1;
      if (slot + i < end) {
        gap = node < 0 ? depth - node : int(own_gaps[node]);
      }
      scores[2 * tile + i] = (gap >= 0 && gap < window) ? products[i] * scale : NO_SCORE;
      best = metal::max(best, scores[2 * tile + i]);
    }
  }

  best = row_max(best);
  const float shrink = metal::fast::exp(peak - best);
  peak = best;
  total *= shrink;
  UNROLL
  for (int i = 0; i < VALUE_CHUNKS * 2; i++) {
    weighted[i] *= shrink;
  }
  UNROLL
  for (int i = 0; i < TILES * 2; i++) {
    scores[i] = scores[i] > NO_SCORE ? metal::fast::exp(scores[i] - peak) : 0.0f;
    total += scores[i];
  }

  UNROLL
  for (int tile = 0; tile < TILES; tile++) {
    const float2 weights = float2(scores[2 * tile], scores[2 * tile + 1]);
    const device S* value = head_values + metal::min(base + 8 * tile + down, end - 1) * WIDTH;
    UNROLL
    for (int chunk = 0; chunk < VALUE_CHUNKS; chunk++) {
      const float4 a = read_four<DIM>(value, 16 * chunk + 2 * across);
      weighted[2 * chunk] = multiply_add(weights, float2(a[0], a[1]), weighted[2 * chunk]);
      weighted[2 * chunk + 1] = multiply_add(weights, float2(a[2], a[3]), weighted[2 * chunk + 1]);
    }
  }
}

total = row_sum(total);
if (wanted < GROUP * rows) {
  const int result = query * spans + part;
  UNROLL
  for (int i = 0; i < VALUE_CHUNKS * 4; i++) {
    const int at = 16 * (i / 4) + 2 * across + i % 4;
    if (at < DIM) {
      sums[result * DIM + at] = weighted[i / 2][i % 2];
    }
  }
  if (across == 0) {
    peaks[result] = peak;
    totals[result] = total;
  }
}
