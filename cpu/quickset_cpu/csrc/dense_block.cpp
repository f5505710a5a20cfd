// Layers of Llama's shape, any number in one call.
//
// They run the very kernels that the layers' modules would, so the bits are the same. What they
// save is some thirty nodes of MLX's graph for each layer, which outweigh a small model's
// arithmetic.
#include "simd.h"
#include "threads.h"

namespace quickset {
namespace {

Buffer temporary(int slot, size_t size, Dtype dtype) {
  static thread_local std::vector<char> buffers[5];
  return {scratch(buffers[slot], size * size_of(dtype)), dtype};
}

// [outer][inner][dim] to [inner][outer][dim].
void swap_axes(Buffer from, int outer, int inner, int dim, Buffer to) {
  parallel_for(inner, size_t(outer) * inner * dim / 4, [&](int i) {
    for (int o = 0; o < outer; ++o)
      std::memcpy((to + (size_t(i) * outer + o) * dim).data,
                  (from + (size_t(o) * inner + i) * dim).data, dim * size_of(from.dtype));
  });
}

void add_to(Buffer sum, Buffer x, int rows, int width) {
  with_type(sum.dtype, [&]<class T>(T) {
    parallel_for(rows, size_t(rows) * width / 4, [&](int r) {
      T *to = sum.as<T>() + size_t(r) * width, *from = x.as<T>() + size_t(r) * width;
      for (int i = 0; i < width; i += kLanes)
        store(to + i, load(to + i, width - i) + load(from + i, width - i), width - i);
    });
  });
}

// Multiplies the first `dims` of each row of each head by factor(row).
template <class Factor>
void scale_heads(Buffer x, int heads, int rows, int width, int dims, Factor factor) {
  with_type(x.dtype, [&]<class T>(T) {
    parallel_for(heads * rows, size_t(heads) * rows * dims / 4, [&](size_t index) {
      T* row = x.as<T>() + index * width;
      for (int i = 0; i < dims; i += kLanes)
        store(row + i, load(row + i, dims - i) * factor(index % rows), dims - i);
    });
  });
}

void project_heads(const DenseBlock& b, Buffer x, int rows, const int32_t* positions,
                   const float* query_factors, Buffer out) {
  const size_t head = size_t(rows) * b.head_dim;
  const Buffer normed = temporary(0, size_t(rows) * b.width, x.dtype);
  Projection qkv[] = {b.layers[0], b.layers[1], b.layers[2]};
  for (int i = 0; i < 3; ++i)
    qkv[i].out = temporary(1 + i, size_t(rows) * qkv[i].weight.outputs, x.dtype);
  rms_norm(x, rows, b.width, b.norms[0], b.eps, normed);
  matmul(normed, rows, qkv);

  const Buffer by_head[] = {out, out + b.heads * head, out + (b.heads + b.kv_heads) * head};
  for (int i = 0; i < 3; ++i) {
    const int heads = i ? b.kv_heads : b.heads;
    swap_axes(qkv[i].out, rows, heads, b.head_dim, by_head[i]);
    if (i < 2 && b.norms[2 + i].data)
      rms_norm(by_head[i], heads * rows, b.head_dim, b.norms[2 + i], b.eps, by_head[i]);
  }
  if (Rope turn = b.rope; turn.dims) {
    turn.heads = b.heads + b.kv_heads, turn.rows = rows, turn.positions = positions;
    if (b.gain != 1)
      scale_heads(out, turn.heads, rows, b.head_dim, turn.dims, [&](int) { return b.gain; });
    rope(turn, out, out);
  }
  if (query_factors)
    scale_heads(out, b.heads, rows, b.head_dim, b.head_dim,
                [&](int r) { return query_factors[r]; });
}

}  // namespace

void begin_blocks(std::span<const DenseBlock> blocks, Buffer x, int rows, const int32_t* positions,
                  const float* query_factors, std::span<const Segment> segments, Buffer heads) {
  const size_t count = segments.size() / blocks.size();
  for (size_t i = 0; i < blocks.size(); ++i) {
    const DenseBlock& b = blocks[i];
    const auto own = segments.subspan(i * count, count);
    const size_t head = size_t(rows) * b.head_dim;
    project_heads(b, x, rows, positions, query_factors, heads);
    Buffer next = heads + b.heads * head;
    for (const auto& [a, keys, values] : own) {
      store_slots(a, next, keys);
      store_slots(a, next + b.kv_heads * head, values);
      next = next + a.rows * b.head_dim;
    }
    if (i + 1 < blocks.size()) end_block(b, x, rows, heads, own, x);
  }
}

void end_block(const DenseBlock& b, Buffer x, int rows, Buffer heads,
               std::span<const Segment> segments, Buffer out) {
  Projection mix = b.layers[3], gate_up[] = {b.layers[4], b.layers[5]}, down = b.layers[6];
  const size_t size = size_t(rows) * b.width, hidden = size_t(rows) * down.weight.inputs;
  const size_t mixed = size_t(rows) * mix.weight.inputs;
  const Buffer attended = temporary(0, mixed, x.dtype), joined = temporary(1, mixed, x.dtype);
  size_t first = 0;
  for (const auto& [a, keys, values] : segments) {
    attention(a, heads + first, keys, values, {}, attended + first);
    first += a.rows * b.head_dim;
  }
  swap_axes(attended, b.heads, rows, b.head_dim, joined);
  mix.out = temporary(2, size, x.dtype);
  matmul(joined, rows, {&mix, 1});
  add_to(mix.out, x, rows, b.width);

  const Buffer normed = temporary(0, size, x.dtype);
  const Buffer gate = gate_up[0].out = temporary(3, hidden, x.dtype);
  const Buffer up = gate_up[1].out = temporary(4, hidden, x.dtype);
  down.out = out;
  rms_norm(mix.out, rows, b.width, b.norms[1], b.eps, normed);
  matmul(normed, rows, gate_up);
  swiglu(gate, up, hidden, gate);
  matmul(gate, rows, {&down, 1});
  add_to(out, mix.out, rows, b.width);
}

}  // namespace quickset
