// Attention of 8 queries over one span of keys, by one SIMD-group, with a running softmax. The
// queries of a key head are the rows times its GROUP heads, so they share each read of K and V.
//
// Spans and their blocks lie at fixed positions, and a row visits its path in the order of position.
// So a row gets the same bits in any tree, and when its ancestors have become history.
//
//   queries [heads, rows, DIM]    keys, values [kv_heads, capacity, WIDTH]
//   paths [rows, 1 + levels]: a row's depth, and then the node that it sees at each, or -1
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
const int span = first_span + part;
const int length = dropped + past;  // the root's position
const int begin = metal::max(4 * span + span * span / 4, first / BLOCK) * BLOCK;
const int end = metal::min((4 * (span + 1) + (span + 1) * (span + 1) / 4) * BLOCK, length + levels);

// Lanes beyond the last query repeat it, since every lane must take part in a product.
const int wanted = int(thread_position_in_grid.y) * 8 + down;
const int taken = metal::min(wanted, GROUP * rows - 1);
const int row = taken / GROUP;
const int first_row = int(thread_position_in_grid.y) * 8 / GROUP;
const int last_row = metal::min((int(thread_position_in_grid.y) * 8 + 7) / GROUP, rows - 1);
const int query = (kv_head * GROUP + taken % GROUP) * rows + row;
const int position = length + paths[row * (1 + levels)];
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

// In a block that reaches into the tree, each row has its own keys, and so its own turn. A key that a
// query does not see gets no weight, which changes no sum.
for (int base = begin, turn = first_row; base < end;) {
  const bool is_shared = base + BLOCK <= length;
  const device int* path = paths + turn * (1 + levels) + 1;
  float scores[TILES * 2];
  float best = peak;
  UNROLL
  for (int tile = 0; tile < TILES; tile++) {
    const int at = base + 8 * tile + across;
    const int slots[2] = {
        slot_of(at, first, dropped, past, path, levels),
        slot_of(at + 1, first, dropped, past, path, levels)};
    const device S* left = head_keys + (slots[0] < 0 ? past : slots[0]) * WIDTH;
    const device S* right = head_keys + (slots[1] < 0 ? past : slots[1]) * WIDTH;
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
      const bool sees = slots[i] >= 0 && (is_shared || turn == row) && position - at - i < window;
      scores[2 * tile + i] = sees ? products[i] * scale : NO_SCORE;
      best = metal::max(best, scores[2 * tile + i]);
    }
  }

  best = row_max(best);
  const float shrink = best > peak ? metal::fast::exp(peak - best) : 1.0f;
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
    const int slot = slot_of(base + 8 * tile + down, first, dropped, past, path, levels);
    const device S* value = head_values + (slot < 0 ? past : slot) * WIDTH;
    UNROLL
    for (int chunk = 0; chunk < VALUE_CHUNKS; chunk++) {
      const float4 a = read_four<DIM>(value, 16 * chunk + 2 * across);
      weighted[2 * chunk] = multiply_add(weights, float2(a[0], a[1]), weighted[2 * chunk]);
      weighted[2 * chunk + 1] = multiply_add(weights, float2(a[2], a[3]), weighted[2 * chunk + 1]);
    }
  }

  const bool is_done = is_shared || turn == last_row;
  base += is_done ? BLOCK : 0;
  turn = is_done ? first_row : turn + 1;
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
