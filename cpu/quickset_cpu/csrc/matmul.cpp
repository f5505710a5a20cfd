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

void matmul(Buffer x, int rows, std::span<const Projection> projections) {
  while (!projections.empty()) {
    const Packed first = expanded(projections[0].weight);
    const auto differs = [&](const Projection& p) {
      const Packed w = expanded(p.weight);
      return w.format != first.format || w.bits != first.bits || w.group != first.group ||
             w.buffer.dtype != first.buffer.dtype;
    };
    const size_t alike = std::ranges::find_if(projections, differs) - projections.begin();
    const auto multiply = first.format == Format::floats ? multiply_floats : multiply_quantised;
    multiply(x, rows, projections.first(alike));
    projections = projections.subspan(alike);
  }
}

// The rows that chose the same expert go through it together, so that it is read once.
void matmul_experts(Buffer x, int rows, const int32_t* experts, Packed w, Buffer out) {
  const size_t x_row = size_t(w.inputs) * size_of(x.dtype);
  const size_t out_row = size_t(w.outputs) * size_of(out.dtype);
  std::vector<int> order(rows), starts;
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int row) { return experts[row]; });
  for (int i = 0; i <= rows; ++i)
    if (i == 0 || i == rows || experts[order[i]] != experts[order[i - 1]]) starts.push_back(i);

  // With enough experts to go round, each is one thread's. Otherwise all threads share each.
  const int groups = starts.size() - 1;
  const size_t work = groups < 3 * thread_count() ? 0 : size_t(rows) * w.inputs * w.outputs;
  parallel_for(groups, work, [&](int group) {
    static thread_local std::vector<char> inputs, outputs;
    const std::span own(order.begin() + starts[group], order.begin() + starts[group + 1]);
    char* gathered = scratch(inputs, own.size() * x_row);
    char* results = scratch(outputs, own.size() * out_row);
    for (size_t i = 0; i < own.size(); ++i)
      std::memcpy(gathered + i * x_row, x.as<char>() + own[i] * x_row, x_row);
    const int expert = std::clamp(experts[own[0]], 0, w.experts - 1);
    const Projection projection{w, {}, {results, out.dtype}, expert};
    matmul({gathered, x.dtype}, own.size(), {&projection, 1});
    for (size_t i = 0; i < own.size(); ++i)
      std::memcpy(out.as<char>() + own[i] * out_row, results + i * out_row, out_row);
  });
}

}  // namespace quickset
