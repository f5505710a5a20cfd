// The ops on packed weights.
#include "bind.h"

namespace quickset {
namespace {

using Dimensions = std::array<int, 5>;         // experts, outputs, inputs, bits, group
using Matrix = std::tuple<array, Dimensions>;  // as `pack` returns it
using Layer = std::tuple<Matrix, Optional>;    // with its bias

Packed describe(Dimensions d, mx::Dtype dtype) {
  return {{nullptr, dtype_of(dtype)}, d[0], d[1], d[2], d[3], d[4]};
}

mx::Shape storage_for(Packed w) {
  const auto [height, width] = packed_shape(w);
  return {height, width};
}

// All but the data, which exists only once the graph is evaluated.
Packed describe(const Matrix& matrix) {
  const auto& [storage, dimensions] = matrix;
  const Packed w = describe(dimensions, floats(storage).dtype());
  require(storage.shape() == storage_for(w), "the packed matrix has the wrong shape");
  return w;
}

Packed filled(Packed w, Buffer data) {
  w.buffer = data;
  return w;
}

// Layers as inputs of a graph node, and as projections again when it runs.
class Layers {
 public:
  Layers(const std::vector<Layer>& layers, mx::Dtype dtype, std::vector<array>& inputs)
      : first_(inputs.size()) {
    for (const auto& [matrix, bias] : layers) {
      const Packed w = describe(matrix);
      require(!bias || bias->size() == size_t(w.outputs), "the bias does not fit the weight");
      inputs.push_back(std::get<0>(matrix));
      if (bias) inputs.push_back(mx::astype(*bias, dtype));
      shapes_.emplace_back(w, bias.has_value());
    }
  }

  Packed operator[](int i) const { return shapes_[i].first; }

  std::vector<Projection> projections(const Buffers& in) const {
    std::vector<Projection> result;
    size_t next = first_;
    for (const auto& [w, has_bias] : shapes_) {
      result.push_back({filled(w, in[next++])});
      if (has_bias) result.back().bias = in[next++];
    }
    return result;
  }

 private:
  size_t first_;
  std::vector<std::pair<Packed, bool>> shapes_;
};

// `affine` is empty, or the scales and the biases.
Matrix pack_op(const array& weight, const std::vector<array>& affine, int bits) {
  require((weight.ndim() == 2 || weight.ndim() == 3) && weight.size() > 0, "pack: not a matrix");
  Dimensions d{weight.ndim() == 3 ? weight.shape(0) : 1, weight.shape(-2), weight.shape(-1), bits,
               0};
  if (bits) {
    require((bits == 4 || bits == 8) && weight.dtype() == mx::uint32 && affine.size() == 2 &&
                affine[0].shape() == with_width(weight.shape(), affine[0].shape(-1)) &&
                affine[0].shape() == affine[1].shape() && affine[0].dtype() == affine[1].dtype(),
            "pack: expected 4-bit or 8-bit words, with scales and biases");
    d[2] *= 32 / bits, d[4] = d[2] / affine[0].shape(-1);
    require((d[4] == 32 || d[4] == kMaxGroup) && d[2] % d[4] == 0, "pack: groups of 32 or 64");
  }
  const mx::Dtype dtype = floats(bits ? affine[0] : weight).dtype();
  const Packed w = describe(d, dtype);
  std::vector<array> inputs{weight};
  inputs.insert(inputs.end(), affine.begin(), affine.end());
  const auto body = [=](const Buffers& in, const Buffers& out) {
    pack(in[0], optional_input(in, 1), optional_input(in, 2), filled(w, out[0]));
  };
  return {launch("pack", storage_for(w), dtype, inputs, body), d};
}

array unpack_rows_op(const Matrix& matrix, const array& ids) {
  const Packed w = describe(matrix);
  const array& storage = std::get<0>(matrix);
  mx::Shape shape = ids.shape();
  shape.push_back(w.inputs);
  const int count = ids.size();
  return launch("unpack_rows", shape, storage.dtype(), {storage, mx::astype(ids, mx::int32)},
                [=](const Buffers& in, const Buffers& out) {
                  unpack_rows(filled(w, in[0]), in[1].as<int32_t>(), count, out[0]);
                });
}

array matmul_op(const Matrix& matrix, const array& x, const Optional& bias) {
  const mx::Dtype dtype = mx::promote_types(common_type(x, bias), std::get<0>(matrix).dtype());
  std::vector<array> inputs{x};
  const Layers layers({{matrix, bias}}, dtype, inputs);
  require(x.shape(-1) == layers[0].inputs, "matmul: x does not fit the weight");
  const int rows = rows_of(x);
  return launch("matmul", with_width(x.shape(), layers[0].outputs), dtype, std::move(inputs),
                [=](const Buffers& in, const Buffers& out) {
                  std::vector<Projection> projections = layers.projections(in);
                  projections[0].out = out[0];
                  matmul(in[0], rows, projections);
                });
}

array matmul_experts_op(const Matrix& matrix, const array& x, const array& experts) {
  const Packed w = describe(matrix);
  const array& storage = std::get<0>(matrix);
  mx::Shape shape = experts.shape();
  shape.insert(shape.end(), {1, w.inputs});
  const int rows = experts.size();
  return launch("matmul_experts", with_width(shape, w.outputs), common_type(x, storage),
                {mx::broadcast_to(x, shape), mx::astype(experts, mx::int32), storage},
                [=](const Buffers& in, const Buffers& out) {
                  matmul_experts(in[0], rows, in[1].as<int32_t>(), filled(w, in[2]), out[0]);
                });
}

DenseBlock block_of(const array& x, const array& norm, float eps, int head_dim) {
  require(floats(x).ndim() == 3 && x.shape(0) == 1 && norm.shape() == mx::Shape{x.shape(2)} &&
              norm.dtype() == x.dtype() && head_dim > 0,
          "a dense block takes x as [1, rows, width], and a norm of the same width and type");
  return {.rows = x.shape(1), .width = x.shape(2), .head_dim = head_dim, .eps = eps};
}

DenseBlock filled(DenseBlock block, const Buffers& in) {
  block.x = in[0], block.norm = in[1];
  return block;
}

std::vector<array> project_heads_op(const array& x, const array& norm, float eps,
                                    const std::vector<Layer>& qkv, int head_dim) {
  const DenseBlock block = block_of(x, norm, eps, head_dim);
  require(qkv.size() == 3, "project_heads: three layers");
  std::vector<array> inputs{x, norm};
  const Layers layers(qkv, x.dtype(), inputs);
  std::vector<mx::Shape> shapes;
  for (int i = 0; i < 3; ++i) {
    require(layers[i].inputs == block.width && layers[i].outputs % head_dim == 0,
            "project_heads: a layer does not fit");
    shapes.push_back({1, layers[i].outputs / head_dim, block.rows, head_dim});
  }
  return launch_several("project_heads", shapes, std::vector(3, x.dtype()), inputs,
                        [=](const Buffers& in, const Buffers& out) {
                          std::vector<Projection> projections = layers.projections(in);
                          project_heads(filled(block, in), projections, out.data());
                        });
}

array feed_forward_op(const array& x, const array& attended, const array& norm, float eps,
                      const std::vector<Layer>& mix_gate_up_down) {
  const DenseBlock block = block_of(x, norm, eps, attended.shape(-1));
  require(mix_gate_up_down.size() == 4, "feed_forward: four layers");
  std::vector<array> inputs{x, norm, mx::astype(attended, x.dtype())};
  const Layers layers(mix_gate_up_down, x.dtype(), inputs);
  const Packed mix = layers[0], gate = layers[1], up = layers[2], down = layers[3];
  require(
      attended.shape() == mx::Shape{1, mix.inputs / block.head_dim, block.rows, block.head_dim} &&
          mix.outputs == block.width && gate.inputs == block.width && up.inputs == block.width &&
          gate.outputs == down.inputs && up.outputs == down.inputs && down.outputs == block.width,
      "feed_forward: a layer does not fit");
  return launch("feed_forward", x.shape(), x.dtype(), std::move(inputs),
                [=](const Buffers& in, const Buffers& out) {
                  std::vector<Projection> projections = layers.projections(in);
                  feed_forward(filled(block, in), in[2], projections, out[0]);
                });
}

}  // namespace

void bind_matrices(nanobind::module_& m) {
  using namespace nanobind::literals;
  m.def("pack", pack_op);
  m.def("unpack_rows", unpack_rows_op);
  m.def("matmul", matmul_op, "matrix"_a, "x"_a, "bias"_a = nanobind::none());
  m.def("matmul_experts", matmul_experts_op);
  m.def("project_heads", project_heads_op);
  m.def("feed_forward", feed_forward_op);
}

}  // namespace quickset
