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
  static thread_local std::vector<char> inputs, outputs;
  const size_t x_row = size_t(w.inputs) * size_of(x.dtype);
  const size_t out_row = size_t(w.outputs) * size_of(out.dtype);
  const Buffer gathered{scratch(inputs, rows * x_row), x.dtype};
  const Buffer results{scratch(outputs, rows * out_row), out.dtype};
  std::vector<int> order(rows);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int row) { return experts[row]; });

  for (int first = 0, count; first < rows; first += count) {
    const int expert = experts[order[first]];
    for (count = 0; first + count < rows && experts[order[first + count]] == expert; ++count)
      std::memcpy(gathered.as<char>() + count * x_row, x.as<char>() + order[first + count] * x_row,
                  x_row);
    const Projection projection{w, {}, results, std::clamp(expert, 0, w.experts - 1)};
    matmul(gathered, count, {&projection, 1});
    for (int i = 0; i < count; ++i)
      std::memcpy(out.as<char>() + order[first + i] * out_row, results.as<char>() + i * out_row,
                  out_row);
  }
}

}  // namespace quickset
