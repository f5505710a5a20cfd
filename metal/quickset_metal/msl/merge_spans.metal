// Merges the spans of attend_span.metal into one softmax. One thread per query and dimension.
// A sink is one more score of its head, with no value.

const int at = int(thread_position_in_grid.x);
const int query = int(thread_position_in_grid.y);

const float sink = SINKS ? static_cast<float>(sinks[query / rows]) : NO_SCORE;
float peak = sink;
for (int part = 0; part < spans; part++) {
  peak = metal::max(peak, float(peaks[query * spans + part]));
}

float total = metal::fast::exp(sink - peak);
float sum = 0.0f;
for (int part = 0; part < spans; part++) {
  const int result = query * spans + part;
  const float shrink = metal::fast::exp(peaks[result] - peak);
  total += shrink * totals[result];
  sum += shrink * sums[result * DIM + at];
}
out[query * DIM + at] = static_cast<T>(sum / total);
