// The fused layers, and the ops that change a cache's buffers in place.
#include "bind.h"

namespace quickset {
namespace {

// These are the tuples of the engine's backends/dense_blocks.py.
using Layer = std::tuple<nanobind::capsule, Optional>;
using RopeSettings = std::tuple<int, bool, std::optional<float>, float, Optional>;
using Weights = std::tuple<std::vector<Layer>, std::vector<array>, float, int, float,
                           std::optional<RopeSettings>, float>;
using Rows = std::tuple<array, int>;
using History = std::tuple<array, array, int, std::optional<int>>;

class Stack {
 public:
  explicit Stack(const std::vector<Weights>& weights)
      : dtype(floats(std::get<1>(weights.at(0)).at(0)).dtype()) {
    for (const Weights& own : weights) {
      const DenseBlock& b = blocks.emplace_back(describe(own));
      require(b.width == blocks[0].width && b.heads == blocks[0].heads &&
                  b.kv_heads == blocks[0].kv_heads && b.head_dim == blocks[0].head_dim,
              "dense_blocks: the layers differ in shape");
    }
  }

  const mx::Dtype dtype;
  std::vector<DenseBlock> blocks;

 private:
  DenseBlock describe(const Weights& weights) {
    const auto& [layers, norms, eps, head_dim, scale, rope, gain] = weights;
    require(layers.size() == 7 && (norms.size() == 2 || norms.size() == 4) && head_dim > 0,
            "dense_blocks: seven matrices, and two or four norms");
    DenseBlock b{.width = int(norms[0].size()),
                 .head_dim = head_dim,
                 .eps = eps,
                 .scale = scale,
                 .gain = gain};
    for (size_t i = 0; i < norms.size(); ++i)
      b.norms[i] = hold(norms[i], i < 2 ? b.width : head_dim, dtype);
    for (size_t i = 0; i < layers.size(); ++i) {
      const auto& [capsule, bias] = layers[i];
      const auto& [storage, w] = opened<Matrix>(capsule);
      held_.push_back(storage);
      b.layers[i] = {w, bias ? hold(*bias, w.outputs, dtype) : Buffer{}};
    }
    b.heads = b.layers[0].weight.outputs / head_dim;
    b.kv_heads = b.layers[1].weight.outputs / head_dim;
    const int q = b.heads * head_dim, k = b.kv_heads * head_dim, x = b.width;
    const int inner = b.layers[6].weight.inputs;
    const int shapes[][2] = {{q, x}, {k, x}, {k, x}, {x, q}, {inner, x}, {inner, x}, {x, inner}};
    for (size_t i = 0; i < layers.size(); ++i) {
      const Packed w = b.layers[i].weight;
      require(w.outputs == shapes[i][0] && w.inputs == shapes[i][1] && k && q % k == 0,
              "dense_blocks: a matrix does not fit");
    }
    if (rope) {
      const auto& [dims, interleaved, base, factor, periods] = *rope;
      b.rope = rope_for(head_dim, dims, interleaved, base, factor, periods);
      if (periods) b.rope.periods = hold(*periods, dims / 2, mx::float32).as<float>();
    }
    return b;
  }

  Buffer hold(const array& vector, int size, mx::Dtype type) {
    require(int(vector.size()) == size, "dense_blocks: a norm or a bias does not fit");
    array& own = held_.emplace_back(mx::contiguous(mx::astype(vector, type)));
    own.eval();
    return buffer_of(own);
  }

  std::vector<array> held_;  // which the blocks point into
};

using Shared = std::shared_ptr<const Stack>;  // a graph may outlive its model

Segment segment_of(const DenseBlock& b, const array& x, const Rows& tree, const History& history) {
  const auto& [parents, rows] = tree;
  const auto& [keys, values, past, window] = history;
  const bool is_packed = keys.dtype() == mx::int8;
  const int slot = is_packed ? packed_width(b.head_dim) : b.head_dim, nodes = parents.size();
  require(keys.shape() == mx::Shape{1, b.kv_heads, keys.shape(2), slot} &&
              values.shape() == keys.shape() && values.dtype() == keys.dtype() &&
              (is_packed || keys.dtype() == x.dtype()) && past >= 0 && rows > 0 && rows <= nodes &&
              past + nodes <= keys.shape(2),
          "dense_blocks: the tree does not fit the cache");
  return {{.heads = b.heads,
           .kv_heads = b.kv_heads,
           .key_dim = b.head_dim,
           .value_dim = b.head_dim,
           .rows = rows,
           .head_rows = x.shape(1),
           .capacity = keys.shape(2),
           .past = past,
           .nodes = nodes,
           .window = window.value_or(0),
           .scale = b.scale}};
}

// Points each segment at its tree, which come round for each layer, and at its keys and values.
void fill(std::span<Segment> segments, std::span<const Buffer> parents, const Buffer* caches) {
  for (size_t i = 0; i < segments.size(); ++i) {
    segments[i].shape.parents = parents[i % parents.size()].as<int32_t>();
    segments[i].keys = caches[2 * i], segments[i].values = caches[2 * i + 1];
  }
}

// Two nodes, so that a prefill chunk that needs no logits stops at its last layer's keys.
std::vector<array> run_blocks_op(const nanobind::capsule& capsule, const array& x,
                                 const array& positions, const std::vector<Rows>& trees,
                                 const std::vector<History>& histories, const Optional& factors) {
  const Shared stack = opened<Shared>(capsule);
  const DenseBlock& b = stack->blocks[0];
  const int rows = positions.size(), count = trees.size();
  std::vector<array> parents;
  int total = 0;
  for (const auto& [own, size] : trees)
    parents.push_back(mx::astype(own, mx::int32)), total += size;
  require(x.shape() == mx::Shape{1, rows, b.width} && x.dtype() == stack->dtype && total == rows &&
              rows && histories.size() == count * stack->blocks.size(),
          "dense_blocks: x, the positions, the trees and the histories do not fit each other");

  std::vector<array> inputs{x, mx::astype(positions, mx::int32)};
  inputs.insert(inputs.end(), parents.begin(), parents.end());
  const bool has_factors = factors.has_value();
  require(!factors || int(factors->size()) == rows, "dense_blocks: one factor for each row");
  if (factors) inputs.push_back(mx::astype(*factors, mx::float32));
  std::vector<Segment> segments;
  for (size_t i = 0; i < histories.size(); ++i) {
    segments.push_back(segment_of(stack->blocks[i / count], x, trees[i % count], histories[i]));
    inputs.insert(inputs.end(), {std::get<0>(histories[i]), std::get<1>(histories[i])});
  }
  const mx::Shape heads{b.heads + 2 * b.kv_heads, rows, b.head_dim};
  const auto begin = [=](const Buffers& in, const Buffers& out) mutable {
    fill(segments, std::span(in).subspan(2, count), &out[2]);
    std::memcpy(out[0].data, in[0].data,
                size_t(rows) * stack->blocks[0].width * size_of(in[0].dtype));
    begin_blocks(stack->blocks, out[0], rows, in[1].as<int32_t>(),
                 has_factors ? in[2 + count].as<float>() : nullptr, segments, out[1]);
  };
  std::vector<array> results =
      launch_several("begin_blocks", {x.shape(), heads}, {x.dtype(), x.dtype()}, inputs, begin,
                     2 * histories.size());

  inputs = {results[0], results[1]};
  inputs.insert(inputs.end(), parents.begin(), parents.end());
  inputs.insert(inputs.end(), results.end() - 2 * count, results.end());
  segments.erase(segments.begin(), segments.end() - count);
  const auto end = [=](const Buffers& in, const Buffers& out) mutable {
    fill(segments, std::span(in).subspan(2, count), &in[2 + count]);
    end_block(stack->blocks.back(), in[0], rows, in[1], segments, out[0]);
  };
  results.erase(results.begin());
  results[0] = launch("end_block", x.shape(), x.dtype(), std::move(inputs), end);
  return results;
}

array move_slots_op(const array& buffer, int start, const std::vector<int>& rows) {
  require(buffer.ndim() == 4 && buffer.shape(0) == 1,
          "move_slots: expected [1, heads, capacity, dim]");
  const int heads = buffer.shape(1), capacity = buffer.shape(2);
  const int bytes = buffer.shape(3) * buffer.itemsize();
  for (int i = 0; i < int(rows.size()); ++i)
    require(start >= 0 && rows[i] >= i && start + rows[i] < capacity,
            "move_slots: not a path in the buffer");
  const auto body = [=](const Buffers&, const Buffers& out) {
    move_slots({out[0].data, Dtype::i8}, heads, capacity, bytes, start, rows);
  };
  if (!buffer.is_available() || !buffer.is_donatable() || !buffer.flags().row_contiguous)
    return launch_several("move_slots", {}, {}, {buffer}, body, 1)[0];
  body({}, {buffer_of(buffer)});  // at once, since a node would cost more than the move
  return buffer;
}

}  // namespace

void bind_layers(nanobind::module_& m) {
  using namespace nanobind::literals;
  m.def("stack_blocks", [](const std::vector<Weights>& weights) {
    return sealed<Shared>(std::make_shared<Stack>(weights));
  });
  m.def("run_blocks", run_blocks_op, "stack"_a, "x"_a, "positions"_a, "trees"_a, "histories"_a,
        "factors"_a = nanobind::none());
  m.def("move_slots", move_slots_op);
}

}  // namespace quickset
