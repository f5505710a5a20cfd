// A Llama-style layer before and after its attention, each half as one call.
//
// They run the very kernels that the layer's modules would, so the bits are the same. What they
// save is the cost of some twenty nodes in MLX's graph, which outweighs a small model's arithmetic.
#include "packed.h"
#include "threads.h"

namespace quickset {
namespace {

Buffer temporary(int slot, size_t size, Dtype dtype) {
  static thread_local std::vector<char> buffers[5];
  return {scratch(buffers[slot], size * size_of(dtype)), dtype};
}

// [outer][inner][dim] to [inner][outer][dim].
void swap_axes(Buffer from, int outer, int inner, int dim, Buffer to) {
  const size_t run = size_t(dim) * size_of(from.dtype);
  for (int o = 0; o < outer; ++o)
    for (int i = 0; i < inner; ++i)
      std::memcpy(to.as<char>() + (size_t(i) * outer + o) * run,
                  from.as<char>() + (size_t(o) * inner + i) * run, run);
}

void add_to(Buffer sum, Buffer x, int size) {
  with_type(sum.dtype, [&]<class T>(T) {
    for (int i = 0; i < size; i += kLanes)
      store(sum.as<T>() + i, load(sum.as<T>() + i, size - i) + load(x.as<T>() + i, size - i),
            size - i);
  });
}

}  // namespace

void project_heads(const DenseBlock& b, std::span<Projection> qkv, const Buffer* out) {
  const Buffer normed = temporary(0, size_t(b.rows) * b.width, b.x.dtype);
  rms_norm(b.x, b.rows, b.width, b.norm, b.eps, normed);
  for (int i = 0; i < 3; ++i)
    qkv[i].out = temporary(1 + i, size_t(b.rows) * qkv[i].weight.outputs, b.x.dtype);
  matmul(normed, b.rows, qkv);
  for (int i = 0; i < 3; ++i)
    swap_axes(qkv[i].out, b.rows, qkv[i].weight.outputs / b.head_dim, b.head_dim, out[i]);
}

void feed_forward(const DenseBlock& b, Buffer attended, std::span<Projection> layers, Buffer out) {
  Projection &mix = layers[0], &gate = layers[1], &up = layers[2], &down = layers[3];
  const size_t size = size_t(b.rows) * b.width, hidden = size_t(b.rows) * gate.weight.outputs;
  const Buffer joined = temporary(0, size_t(b.rows) * mix.weight.inputs, out.dtype);
  const Buffer normed = temporary(1, size, out.dtype);
  mix.out = temporary(2, size, out.dtype);
  gate.out = temporary(3, hidden, out.dtype), up.out = temporary(4, hidden, out.dtype);
  down.out = out;

  swap_axes(attended, mix.weight.inputs / b.head_dim, b.rows, b.head_dim, joined);
  matmul(joined, b.rows, layers.first(1));
  add_to(mix.out, b.x, size);
  rms_norm(mix.out, b.rows, b.width, b.norm, b.eps, normed);
  matmul(normed, b.rows, layers.subspan(1, 2));
  swiglu(gate.out, up.out, hidden, gate.out);
  matmul(gate.out, b.rows, layers.last(1));
  add_to(out, mix.out, size);
}

}  // namespace quickset
