// The ops on packed weights.
#include <map>

#include "bind.h"
#include "mlx/transforms.h"

namespace quickset {
namespace {

// All but the data and the sizes. `scales` has the biases too, if the mode has any.
Packed format_of(const array& weight, const std::vector<array>& scales, int bits,
                 const std::string& mode) {
  if (!bits) {
    const Dtype dtype = dtype_of(floats(weight).dtype());
    return {.buffer = {nullptr, dtype},
            .format = Format::floats,
            .bits = 8 * size_of(dtype),
            .group = 2};
  }
  require(weight.dtype() == mx::uint32 && !scales.empty() &&
              scales[0].shape() == with_width(weight.shape(), scales[0].shape(-1)) &&
              int64_t(weight.shape(-1)) * 32 % (bits * scales[0].shape(-1)) == 0,
          "pack: expected words, and a scale for each group of them");
  const int group = weight.shape(-1) * 32 / bits / scales[0].shape(-1);
  if (mode == "affine") {
    require(scales.size() == 2 && scales[0].shape() == scales[1].shape() &&
                scales[0].dtype() == scales[1].dtype(),
            "pack: a bias for each scale");
    require(bits >= 2 && bits <= 8 && bits != 7 && (group == 32 || group == kMaxGroup),
            "pack: 2 to 6 or 8 bits, in groups of 32 or 64");
    const Dtype dtype = dtype_of(floats(scales[0]).dtype());
    return {.buffer = {nullptr, dtype}, .format = Format::affine, .bits = bits, .group = group};
  }
  static const std::map<std::tuple<std::string, int, int>, Format> formats{
      {{"mxfp4", 4, 32}, Format::mxfp4},
      {{"nvfp4", 4, 16}, Format::nvfp4},
      {{"mxfp8", 8, 32}, Format::mxfp8}};
  const auto found = formats.find({mode, bits, group});
  require(found != formats.end() && scales.size() == 1 && scales[0].dtype() == mx::uint8,
          "pack: an unknown mode of quantisation");
  return {.buffer = {nullptr, Dtype::bf16}, .format = found->second, .bits = bits, .group = group};
}

Matrix allocate(Packed w) {
  const Dtype type = w.buffer.dtype;
  const mx::Dtype dtype = type == Dtype::bf16  ? mx::bfloat16
                          : type == Dtype::f16 ? mx::float16
                                               : mx::float32;
  const int lines = packed_bytes(w) / 64 + 1;
  array storage(mx::allocator::malloc(size_t(lines) * 64), {lines, 64 / size_of(type)}, dtype);
  w.buffer = buffer_of(storage);
  ask_for_huge_pages(w);
  return {storage, w, dtype};
}

// It is evaluated at once, so that only one matrix at a time is in memory twice.
nanobind::capsule pack_op(array weight, const std::vector<array>& scales, int bits,
                          const std::string& mode) {
  require((weight.ndim() == 2 || weight.ndim() == 3) && weight.size() > 0, "pack: not a matrix");
  Packed w = format_of(weight, scales, bits, mode);
  w.experts = weight.ndim() == 3 ? weight.shape(0) : 1, w.outputs = weight.shape(-2);
  w.inputs = bits ? w.group * scales[0].shape(-1) : weight.shape(-1);
  std::optional<nanobind::gil_scoped_release> others_may_run(std::in_place);
  if (weight.dtype() == mx::bfloat16) {
    (weight = mx::contiguous(weight)).eval();
    w = narrowest(buffer_of(weight), w);
  }
  std::vector<array> inputs{weight};
  inputs.insert(inputs.end(), scales.begin(), scales.end());
  mx::eval(inputs);  // first, so that what they are made from is freed
  Matrix matrix = allocate(w);
  launch("pack", {1}, mx::uint8, inputs, [w = matrix.packed](const Buffers& in, const Buffers&) {
    pack(in[0], std::span(in).subspan(1), w);
  }).eval();
  others_may_run.reset();
  return sealed(std::move(matrix));
}

// `blocks` has a row of bytes for each output. The caller has checked its size against the type's.
nanobind::capsule pack_blocks_op(array blocks, int type, int inputs, mx::Dtype dtype) {
  Packed w = format_for(Blocks(type));
  require(w.bits && inputs % w.group == 0 && blocks.dtype() == mx::uint8 && blocks.ndim() >= 2,
          "pack_blocks: expected whole blocks of a known type");
  w.experts = blocks.ndim() == 3 ? blocks.shape(0) : 1, w.outputs = blocks.shape(-2),
  w.inputs = inputs;
  Matrix matrix = allocate(w);
  matrix.dtype = dtype;
  {
    const nanobind::gil_scoped_release others_may_run;
    (blocks = mx::contiguous(blocks)).eval();
    pack_blocks(Blocks(type), blocks.data<uint8_t>(), blocks.shape(-1), matrix.packed);
  }
  return sealed(std::move(matrix));
}

// All that describes a packed matrix, as numbers for a file.
using Form = std::array<int, 10>;

Form form_op(const nanobind::capsule& capsule) {
  const Packed w = opened<Matrix>(capsule).packed;
  return {int(w.buffer.dtype), w.experts, w.outputs, w.inputs,
          int(w.format),       w.bits,    w.group,   w.base,
          w.outliers,          w.parts};
}

nanobind::capsule blank_op(Form f) {
  return sealed(allocate(
      {{nullptr, Dtype(f[0])}, f[1], f[2], f[3], Format(f[4]), f[5], f[6], f[7], f[8], f[9]}));
}

// The view is valid for as long as the matrix lives.
nanobind::object memory_op(const nanobind::capsule& capsule) {
  const std::span<char> memory = packed_memory(opened<Matrix>(capsule).packed);
  return nanobind::steal(PyMemoryView_FromMemory(memory.data(), memory.size(), PyBUF_WRITE));
}

// As in MLX, weights with one-byte scales have no say in it.
mx::Dtype result_type(const Matrix& matrix, mx::Dtype x) {
  const Format format = matrix.packed.format;
  const bool has_type =
      format == Format::floats || format == Format::narrowed || format == Format::affine;
  return has_type ? mx::promote_types(x, matrix.dtype) : x;
}

// In these, the storage is an input so that it lives until the kernel has run.
array unpack_rows_op(const nanobind::capsule& capsule, const array& ids) {
  const Matrix& matrix = opened<Matrix>(capsule);
  const Packed w = matrix.packed;
  mx::Shape shape = ids.shape();
  shape.push_back(w.inputs);
  const int count = ids.size();
  return launch("unpack_rows", shape, matrix.dtype, {mx::astype(ids, mx::int32), matrix.storage},
                [=](const Buffers& in, const Buffers& out) {
                  unpack_rows(w, in[0].as<int32_t>(), count, out[0]);
                });
}

array product_of(const Matrix& matrix, const array& x, const Optional& experts,
                 const Optional& bias, const mx::Shape& shape) {
  const Packed w = matrix.packed;
  require(x.shape(-1) == w.inputs, "matmul: x does not fit the weight");
  require(!bias || bias->size() == size_t(w.experts) * w.outputs,
          "the bias does not fit the weight");
  const int rows = experts ? experts->size() : rows_of(x);
  const int fan = experts ? rows / std::max(1, rows_of(x)) : 0;
  const mx::Dtype dtype = result_type(matrix, common_type(x, bias));
  const auto inputs =
      with_optional(with_optional({x, matrix.storage}, experts, mx::int32), bias, dtype);
  array product =
      launch("matmul", shape, dtype, inputs, [=](const Buffers& in, const Buffers& out) {
        const Projection projection{w, optional_input(in, fan ? 3 : 2), out[0]};
        matmul(in[0], rows, {&projection, 1}, fan ? Routing{in[2].as<int32_t>(), fan} : Routing{});
      });
  static_cast<Kernel&>(product.primitive()).matmul = {w, rows, fan};
  return product;
}

array matmul_op(const nanobind::capsule& capsule, const array& x, const Optional& bias) {
  const Matrix& matrix = opened<Matrix>(capsule);
  return product_of(matrix, x, {}, bias, with_width(x.shape(), matrix.packed.outputs));
}

// A row of x that serves all the experts along the last axis is not repeated for them.
array matmul_experts_op(const nanobind::capsule& capsule, const array& x, const array& experts,
                        const Optional& bias) {
  const Matrix& matrix = opened<Matrix>(capsule);
  mx::Shape shape = experts.shape();
  shape.insert(shape.end(), {1, x.shape(-1)});
  mx::Shape distinct = shape;
  if (experts.ndim() && x.ndim() > 2 && x.shape(-3) == 1) distinct.end()[-3] = 1;
  return product_of(matrix, mx::broadcast_to(x, distinct), experts, bias,
                    with_width(shape, matrix.packed.outputs));
}

}  // namespace

void bind_matrices(nanobind::module_& m) {
  using namespace nanobind::literals;
  m.def("unpack_rows", unpack_rows_op);
  m.def("matmul", matmul_op, "matrix"_a, "x"_a, "bias"_a = nanobind::none());
  m.def("matmul_experts", matmul_experts_op, "matrix"_a, "x"_a, "experts"_a,
        "bias"_a = nanobind::none());
  m.def("pack", pack_op);
  m.def("pack_blocks", pack_blocks_op);
  m.def("form", form_op);
  m.def("blank", blank_op);
  m.def("memory", memory_op);
  m.def("packed_bytes",
        [](const nanobind::capsule& matrix) { return opened<Matrix>(matrix).storage.nbytes(); });
}

}  // namespace quickset
