// The last token that top_p keeps, by one threadgroup of GROUPS SIMD-groups for each row.
//
//   logits [rows, vocab]    last [rows]
//   best, probabilities [rows, count]: from merge_tops.metal. With `closed`, they are the top_k.
//
// The nucleus nearly always ends among the best tokens. If not, its end is searched for in the row:
// a token's rank is one number, its logit's bits and then its id's, found four bits at a time.

constexpr int ID_BITS = 20;
const int lane = int(thread_index_in_simdgroup);
const int group = int(simdgroup_index_in_threadgroup);
const int row = int(thread_position_in_grid.y);
threadgroup float partial[GROUPS * 16];

float listed = 0.0f;
for (int rank = 0; rank < count; rank++) {
  listed += probabilities[row * count + rank];
}
const float goal = closed != 0 ? top_p * listed : top_p;
if (closed != 0 || !(listed < goal)) {
  int end = 0;
  for (float mass = probabilities[row * count]; mass < goal && end + 1 < count;) {
    mass += probabilities[row * count + ++end];
  }
  if (group == 0 && lane == 0) {
    last[row] = best[row * count + end];
  }
  return;
}

const float peak = static_cast<float>(logits[row * vocab + best[row * count]]);
const float peak_share = probabilities[row * count];
ulong found = 0;      // the rank's leading bits
float before = 0.0f;  // the probability of all ranks with lower leading bits
for (int shift = LOGIT_BITS + ID_BITS - 4; shift >= 0; shift -= 4) {
  float bins[16] = {0.0f};
  for (int id = 32 * group + lane; id < vocab; id += 32 * GROUPS) {
    const float logit = static_cast<float>(logits[row * vocab + id]);
    const ulong rank = (ulong(falling_bits(logit) >> (32 - LOGIT_BITS)) << ID_BITS) | ulong(id);
    if ((rank >> (shift + 4)) == found) {
      const float share = peak_share * metal::precise::exp(scale * (logit - peak));
      UNROLL
      for (int digit = 0; digit < 16; digit++) {
        bins[digit] += int((rank >> shift) & 15) == digit ? share : 0.0f;
      }
    }
  }
  UNROLL
  for (int digit = 0; digit < 16; digit++) {
    const float sum = metal::simd_sum(bins[digit]);
    if (lane == 0) {
      partial[16 * group + digit] = sum;
    }
  }
  threadgroup_barrier(metal::mem_flags::mem_threadgroup);

  // The bin that reaches the goal, or, if rounding leaves all short, the last that holds anything.
  int chosen = 0;
  float mass = before;
  for (int digit = 0; digit < 16 && mass < goal; digit++) {
    float sum = 0.0f;
    for (int other = 0; other < GROUPS; other++) {
      sum += partial[16 * other + digit];
    }
    if (sum > 0.0f) {
      chosen = digit;
      before = mass;
      mass += sum;
    }
  }
  found = (found << 4) | ulong(chosen);
  threadgroup_barrier(metal::mem_flags::mem_threadgroup);
}
if (group == 0 && lane == 0) {
  last[row] = int(found & ((ulong(1) << ID_BITS) - 1));
}
