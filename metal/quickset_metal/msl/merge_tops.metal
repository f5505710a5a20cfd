// Merges the ranked lists of top_span.metal, by one SIMD-group for each row. A lane follows the
// heads of up to LISTS of them.
//
//   best, probabilities [rows, count]: ids in rank order, and their share of softmax(scale * scores)

const int lane = int(thread_index_in_simdgroup);
const int row = int(thread_position_in_grid.y);

Ranked heads[LISTS];
int cursors[LISTS];
float peak = NO_SCORE;
UNROLL
for (int i = 0; i < LISTS; i++) {
  const int part = 32 * i + lane;
  cursors[i] = (row * spans + part) * count;
  heads[i].value = part < spans ? float(values[cursors[i]]) : -INFINITY;
  heads[i].id = part < spans ? int(ids[cursors[i]]) : NO_ID;
  peak = metal::max(peak, heads[i].value);
}
peak = metal::simd_max(peak);

float total = 0.0f;
UNROLL
for (int i = 0; i < LISTS; i++) {
  if (32 * i + lane < spans) {
    const float shrink = metal::precise::exp(scale * (heads[i].value - peak));
    total += shrink * totals[row * spans + 32 * i + lane];
  }
}
total = metal::simd_sum(total);

for (int rank = 0; rank < count; rank++) {
  Ranked mine = {-INFINITY, NO_ID};
  UNROLL
  for (int i = 0; i < LISTS; i++) {
    if (ranks_before(heads[i], mine)) {
      mine = heads[i];
    }
  }
  const Ranked taken = best_of_lanes(mine);
  if (lane == 0) {
    best[row * count + rank] = taken.id;
    probabilities[row * count + rank] = metal::precise::exp(scale * (taken.value - peak)) / total;
  }
  UNROLL
  for (int i = 0; i < LISTS; i++) {
    if (heads[i].id == taken.id && rank + 1 < count) {
      cursors[i]++;
      heads[i].value = values[cursors[i]];
      heads[i].id = ids[cursors[i]];
    }
  }
}
