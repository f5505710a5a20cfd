// The best `count` scores of one span of one row, by one SIMD-group, which reads each score once.
// Spans interleave in runs of 32 ids, and each lane holds WIDTH scores in registers.
//
//   scores [rows, vocab]    values, ids [rows, spans, count]: in rank order
//   totals [rows, spans]: the sum of exp(scale * (score - the span's best))

const int lane = int(thread_index_in_simdgroup);
const int part = int(thread_position_in_grid.y);
const int row = int(thread_position_in_grid.z);
const int first = 32 * part + lane;
const int stride = 32 * spans;

float own[WIDTH];
float peak = NO_SCORE;
UNROLL
for (int i = 0; i < WIDTH; i++) {
  const int id = first + i * stride;
  own[i] = id < vocab ? static_cast<float>(scores[row * vocab + id]) : -INFINITY;
  peak = own[i] > peak ? own[i] : peak;
}
peak = metal::simd_max(peak);

float total = 0.0f;
UNROLL
for (int i = 0; i < WIDTH; i++) {
  total += metal::precise::exp(scale * (own[i] - peak));
  own[i] = metal::isnan(own[i]) ? -INFINITY : own[i];  // so that all have a rank
}
total = metal::simd_sum(total);
if (lane == 0) {
  totals[row * spans + part] = total;
}

Ranked taken = {INFINITY, -1};
for (int rank = 0; rank < count; rank++) {
  Ranked best = {-INFINITY, NO_ID};
  UNROLL
  for (int i = 0; i < WIDTH; i++) {
    const Ranked candidate = {own[i], first + i * stride};
    if (ranks_before(taken, candidate) && ranks_before(candidate, best)) {
      best = candidate;
    }
  }
  taken = best_of_lanes(best);
  if (lane == 0) {
    values[(row * spans + part) * count + rank] = taken.value;
    ids[(row * spans + part) * count + rank] = taken.id;
  }
}
