// Sends a product to the steps for its weights' format.
#include <numeric>

#include "multiply.h"

namespace quickset {

const char* instruction_set() {
#if defined(QUICKSET_BF16_DOT)
  return "avx512-bf16";
#elif defined(QUICKSET_AVX512)
  return "avx512";
#elif defined(QUICKSET_AVX2) && defined(QUICKSET_VNNI)
  return "avx2-vnni";
#elif defined(QUICKSET_AVX2)
  return "avx2";
#elif defined(QUICKSET_I8MM)
  return "i8mm";
#elif defined(QUICKSET_SDOT)
  return "sdot";
#else
  return "portable";
#endif
}

// The rows that chose the same expert go through it together, so that it is read once.
void matmul(Buffer x, int rows, std::span<const Projection> projections, Routing routing) {
  std::vector<int> order(rows);
  std::iota(order.begin(), order.end(), 0);
  const auto expert = [&](int row) {
    return routing.experts ? std::clamp(routing.experts[row], 0, projections[0].weight.experts - 1)
                           : 0;
  };
  if (routing.experts) std::ranges::sort(order, {}, expert);
  std::vector<Group> groups;
  for (int first = 0, end = 1; end <= rows; ++end)
    if (end == rows || expert(order[end]) != expert(order[first]))
      groups.push_back({expert(order[first]), first, Tiling(end - first)}), first = end;

  while (!projections.empty()) {
    const Packed first = expanded(projections[0].weight);
    const auto differs = [&](const Projection& p) {
      const Packed w = expanded(p.weight);
      return w.format != first.format || w.bits != first.bits || w.group != first.group ||
             w.parts != first.parts || w.buffer.dtype != first.buffer.dtype;
    };
    const size_t alike = std::ranges::find_if(projections, differs) - projections.begin();
    const auto multiply = first.format == Format::floats ? multiply_floats : multiply_quantised;
    multiply({x, order, routing.fan, groups, projections.first(alike)});
    projections = projections.subspan(alike);
  }
}

}  // namespace quickset
