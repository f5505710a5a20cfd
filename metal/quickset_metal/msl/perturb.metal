// Each token's gap to the best logit plus Gumbel noise, or minus infinity if a filter drops it.
// One thread per token and row. Only the tokens that survive pay for their noise.
//
//   logits, scores [rows, vocab]    keys [rows, 2]    best [rows, count]
//   last [rows, kept]: ends with the last token that top_k and top_p keep. With kept = 0, all are.

const int id = int(thread_position_in_grid.x);
const int row = int(thread_position_in_grid.y);

const Ranked own = {static_cast<float>(logits[row * vocab + id]), id};
const float gap = own.value - static_cast<float>(logits[row * vocab + best[row * count]]);
bool allowed = gap >= least_gap;
if (kept > 0) {
  const int end = last[row * kept + kept - 1];
  const Ranked cut = {static_cast<float>(logits[row * vocab + end]), end};
  allowed = allowed && !ranks_before(cut, own);
}

float score = -INFINITY;
if (allowed) {
  const uint bits = scramble(scramble(uint(id) ^ keys[2 * row]) + keys[2 * row + 1]);
  const float chance = (float(bits >> 1) + 0.5f) * 4.6566126e-10f;  // 2^-31 - 2^-55: never 0 or 1
  // -log(1 - chance), corrected for the rounding of the difference: small chances are the winners.
  const float rest = 1.0f - chance;
  const float wait = rest == 1.0f ? chance : chance * (metal::precise::log(rest) / (rest - 1.0f));
  score = gap - temperature * metal::precise::log(wait);
}
scores[row * vocab + id] = score;
