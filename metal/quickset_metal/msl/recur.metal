// Folds the pending path into the state, then runs each node on from its parent's state:
//
//   S = g S_parent + u k^T    y = S q    u = v, or with a beta, u = beta (v - g S_parent k)
//
// The rows of S are independent, so a SIMD-group takes one, spread over its lanes. It walks the
// tree depth first and sets the state aside at forks, in registers. Only the folded state is stored.
//
//   state, folded [HEADS, VALUE_DIM, KEY_DIM]    q, k [nodes, KEY_HEADS, KEY_DIM]
//   v, u, y [nodes, HEADS, VALUE_DIM]            g, beta [nodes, HEADS]

constexpr int WIDTH = (KEY_DIM + 31) / 32;
constexpr int STATE_ROWS = HEADS * VALUE_DIM;
const int lane = int(thread_index_in_simdgroup);
const int row = int(thread_position_in_grid.y);
const int head = row / VALUE_DIM;
const int key_head = head / (HEADS / KEY_HEADS);

float s[WIDTH];
float key[WIDTH];
float query[WIDTH];
read_share<WIDTH, KEY_DIM>(s, state + row * KEY_DIM, lane);

for (int taken = 0; taken < path_length; taken++) {
  const int node = path[taken];
  const float decay = old_g[node * HEADS + head];
  const float update = old_u[node * STATE_ROWS + row];
  read_share<WIDTH, KEY_DIM>(key, old_k + (node * KEY_HEADS + key_head) * KEY_DIM, lane);
  UNROLL
  for (int i = 0; i < WIDTH; i++) {
    s[i] = metal::fma(update, key[i], s[i] * decay);
  }
}
UNROLL
for (int i = 0; i < WIDTH; i++) {
  if (lane * WIDTH + i < KEY_DIM) {
    folded[row * KEY_DIM + lane * WIDTH + i] = s[i];
  }
}

float aside[SLOTS * WIDTH] = {0.0f};
for (int visit = 0; visit < nodes; visit++) {
  const int node = visits[3 * visit];
  const int parent_slot = visits[3 * visit + 1];
  const int own_slot = visits[3 * visit + 2];
  if (parent_slot >= 0) {
    UNROLL
    for (int i = 0; i < SLOTS * WIDTH; i++) {
      if (i / WIDTH == parent_slot) {
        s[i % WIDTH] = aside[i];
      }
    }
  }

  read_share<WIDTH, KEY_DIM>(key, k + (node * KEY_HEADS + key_head) * KEY_DIM, lane);
  read_share<WIDTH, KEY_DIM>(query, q + (node * KEY_HEADS + key_head) * KEY_DIM, lane);
  const float decay = g[node * HEADS + head];
  float recalled = 0.0f;
  UNROLL
  for (int i = 0; i < WIDTH; i++) {
    s[i] *= decay;
    recalled += s[i] * key[i];
  }
  float update = v[node * STATE_ROWS + row];
  if (has_beta != 0) {
    update = beta[node * HEADS + head] * (update - metal::simd_sum(recalled));
  }
  float answer = 0.0f;
  UNROLL
  for (int i = 0; i < WIDTH; i++) {
    s[i] = metal::fma(update, key[i], s[i]);
    answer += s[i] * query[i];
  }
  answer = metal::simd_sum(answer);
  if (lane == 0) {
    y[node * STATE_ROWS + row] = static_cast<T>(answer);
    u[node * STATE_ROWS + row] = update;
  }

  if (own_slot >= 0) {
    UNROLL
    for (int i = 0; i < SLOTS * WIDTH; i++) {
      if (i / WIDTH == own_slot) {
        aside[i] = s[i % WIDTH];
      }
    }
  }
}
