// bf16 weights in 12 bits, with nothing lost. A pass costs what reading its weights does.
//
// All but a few in ten thousand of a trained matrix's weights have one of 16 neighbouring
// exponents. So 4 bits above a base stand for the exponent's 8, and the outliers are listed after
// the panels. Three vectors hold their own weights, and in the 4 bits that fall free those of a
// fourth.
#include <numeric>

#include "packed.h"
#include "threads.h"

namespace quickset {
namespace {

constexpr int kExponents = 16;
constexpr uint32_t kBoth = 0x10001;  // halves of a word
constexpr uint32_t kSign = 0x8000 * kBoth, kOwn = 0x07ff * kBoth | kSign;

struct Outlier {
  uint16_t index;  // in its widened block
  bf16 value;
};

int block_count(Packed w) {
  return w.experts * Geometry(w).panels * ceil_div(w.inputs, block_inputs(w));
}

// Block b has the outliers from firsts[b] up to firsts[b + 1].
struct Outliers {
  uint32_t* firsts;
  Outlier* list;

  explicit Outliers(Packed w)
      : firsts(reinterpret_cast<uint32_t*>(panel_at(w, w.experts * Geometry(w).panels))),
        list(reinterpret_cast<Outlier*>(firsts + block_count(w) + 1)) {}
};

bool is_outlier(bf16 weight, int base) {
  return uint16_t((uint16_t(weight) & 0x7fff) - (base << 7)) >= kExponents << 7;
}

uint32_t count_outliers(const bf16* weights, size_t size, int base) {
  uint32_t count = 0;
  for (size_t i = 0; i < size; ++i) count += is_outlier(weights[i], base);
  return count;
}

void narrow_step(const bf16* from, int base, char* to) {
  Words codes[4];
  for (int i = 0; i < 4; ++i) {
    const Words weights = read<Words>(from + i * kPanel);
    codes[i] =
        weights & kSign | Words(UnsignedShorts(weights) - uint16_t(base << 7)) & 0x07ff * kBoth;
  }
  codes[0] |= (codes[3] & 0x000f * kBoth) << 11;
  codes[1] |= (codes[3] & 0x00f0 * kBoth) << 7;
  codes[2] |= (codes[3] & 0x0700 * kBoth) << 3 | (codes[3] & kSign) >> 1;
  std::memcpy(to, codes, 3 * sizeof(Words));
}

}  // namespace

size_t outlier_bytes(Packed w) {
  return (block_count(w) + 1) * sizeof(uint32_t) + w.outliers * sizeof(Outlier);
}

Packed narrowest(Buffer weight, Packed w) {
  constexpr size_t kSamples = 1 << 16, kRare = 256;
  const size_t rows = size_t(w.experts) * w.outputs, size = rows * w.inputs;
  size_t below[257] = {};  // how many of the samples have a lower exponent
  for (size_t i = 0; i < size; i += size / kSamples | 1)
    ++below[1 + (weight.as<uint16_t>()[i] >> 7 & 0xff)];
  std::partial_sum(below, below + 257, below);
  const auto covered = [&](int base) { return below[base + kExponents] - below[base]; };
  int base = 0;
  for (int other = 1; other + kExponents < 256; ++other)
    if (covered(other) > covered(base)) base = other;

  std::vector<size_t> counts(rows);
  parallel_for(rows, size, [&](int r) {
    counts[r] = count_outliers(weight.as<bf16>() + size_t(r) * w.inputs, w.inputs, base);
  });
  const size_t outliers = std::reduce(counts.begin(), counts.end());
  if (outliers > size / kRare) return w;
  w.format = Format::narrowed, w.bits = 12, w.group = 4, w.base = base, w.outliers = outliers;
  return w;
}

void narrow(Buffer weight, Packed out) {
  const Geometry geometry(out);
  const int panels = out.experts * geometry.panels, block_size = block_inputs(out) * kPanel;
  const int panel_size = geometry.steps * out.group * kPanel;
  std::vector<std::vector<Outlier>> found(block_count(out));
  parallel_for(panels, size_t(panels) * panel_size, [&](int panel) {
    static thread_local std::vector<bf16> whole;
    whole.assign(panel_size, bf16(out.base << 7));  // padding is no outlier
    pack_floats(weight, out, panel, reinterpret_cast<char*>(whole.data()));
    char* to = panel_at(out, panel);
    for (int step = 0; step < panel_size; step += 4 * kPanel, to += geometry.step_bytes) {
      narrow_step(&whole[step], out.base, to);
      if (!count_outliers(&whole[step], 4 * kPanel, out.base)) continue;
      auto& own = found[found.size() / panels * panel + step / block_size];
      for (int i = step; i < step + 4 * kPanel; ++i)
        if (is_outlier(whole[i], out.base)) own.push_back({uint16_t(i % block_size), whole[i]});
    }
  });
  Outliers outliers(out);
  uint32_t count = *outliers.firsts = 0;
  for (const auto& own : found) {
    std::ranges::copy(own, outliers.list + count);
    *++outliers.firsts = count += own.size();
  }
}

void expand_narrowed(Packed w, Steps steps, char* to, Prefetcher ahead) {
  const Outliers outliers(w);
  const uint32_t first = outliers.firsts[steps.block], end = outliers.firsts[steps.block + 1];
  __builtin_prefetch(outliers.firsts + steps.block + 16),
      __builtin_prefetch(outliers.list + end + 16);
  const uint32_t base = (w.base << 7) * kBoth;
  const Words* from = reinterpret_cast<const Words*>(steps.data);
  Words* out = reinterpret_cast<Words*>(to);
  for (int s = 0; s < steps.count; ++s, from += 3, out += 4) {
    ahead.advance<3 * sizeof(Words)>();
    const Words a = from[0], b = from[1], c = from[2];
    out[0] = (a & kOwn) + base, out[1] = (b & kOwn) + base, out[2] = (c & kOwn) + base;
    out[3] = (a >> 11 & 0x000f * kBoth | b >> 7 & 0x00f0 * kBoth | c >> 3 & 0x0700 * kBoth |
              c << 1 & kSign) +
             base;
  }
  for (uint32_t i = first; i < end; ++i)
    reinterpret_cast<bf16*>(to)[outliers.list[i].index] = outliers.list[i].value;
}

}  // namespace quickset
