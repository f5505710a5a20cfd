// One matmul without MLX, so that an emulator can run the kernels of another processor.
//
// Reads cases until its input ends: format, bits, group, outputs, inputs and rows as 32-bit
// numbers, then the weights, the scales, the biases and x, each after its size. All floats are
// bfloat16 but x. For each it writes the product, and then the weights as floats.
#include <cstdio>
#include <numeric>
#include <vector>

#include "kernels.h"

using namespace quickset;

std::vector<char> read_bytes() {
  int32_t size = 0;
  std::fread(&size, 4, 1, stdin);
  std::vector<char> bytes(size);
  std::fread(bytes.data(), 1, size, stdin);
  return bytes;
}

int main() {
  std::puts(instruction_set());
  for (int32_t n[6]; std::fread(n, 4, 6, stdin) == 6;) {
    auto weight = read_bytes(), scales = read_bytes(), biases = read_bytes(), x = read_bytes();
    Packed w{{nullptr, Dtype::bf16}, 1, n[3], n[4], Format(n[0]), n[1], n[2]};
    if (w.format == Format::floats) w = narrowest({weight.data(), Dtype::bf16}, w);
    std::vector<char> storage(packed_bytes(w));
    w.buffer.data = storage.data();
    const Buffer parts[] = {{scales.data()}, {biases.data()}};
    pack({weight.data(), Dtype::bf16}, std::span(parts, !scales.empty() + !biases.empty()), w);

    std::vector<float> product(n[5] * w.outputs), whole(w.outputs * w.inputs);
    const Projection projection{w, {}, {product.data()}};
    matmul({x.data()}, n[5], {&projection, 1});
    std::vector<int32_t> ids(w.outputs);
    std::iota(ids.begin(), ids.end(), 0);
    unpack_rows(w, ids.data(), w.outputs, {whole.data()});
    for (const auto& result : {product, whole})
      std::fwrite(result.data(), 4, result.size(), stdout);
  }
}
