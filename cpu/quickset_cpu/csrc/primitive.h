// Runs a kernel as a node of MLX's lazy graph, on the CPU stream's own thread.
#pragma once

#include <cstring>
#include <functional>
#include <optional>
#include <stdexcept>
#include <vector>

#include "kernels.h"
#include "mlx/backend/cpu/encoder.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"

namespace quickset {

namespace mx = mlx::core;

using Buffers = std::vector<Buffer>;
using Body = std::function<void(const Buffers& in, const Buffers& out)>;

inline Dtype dtype_of(mx::Dtype dtype) {
  if (dtype == mx::int8) return Dtype::i8;
  return dtype == mx::bfloat16 ? Dtype::bf16 : dtype == mx::float16 ? Dtype::f16 : Dtype::f32;
}

inline Buffer buffer_of(const mx::array& a) {
  return {const_cast<char*>(a.data<char>()), dtype_of(a.dtype())};
}

// An input that is a transpose, slice or broadcast, and has to be made dense first.
struct Strided {
  size_t input, item_size, bytes;
  mx::Shape shape;
  mx::Strides strides;

  char* copy(const char* from, char* to, size_t axis = 0) const {
    if (axis == shape.size() || (axis + 1 == shape.size() && strides[axis] == 1)) {
      const size_t run = item_size * (axis == shape.size() ? 1 : shape[axis]);
      return static_cast<char*>(std::memcpy(to, from, run)) + run;
    }
    for (int i = 0; i < shape[axis]; ++i)
      to = copy(from + i * strides[axis] * ptrdiff_t(item_size), to, axis + 1);
    return to;
  }
};

// What a program needs in order to join a matmul with others. Its inputs are x, the packed weights,
// each row's expert if `fan` is set, and then any bias.
struct Matmul {
  Packed weight;
  int rows, fan;
};

class Kernel : public mx::Primitive {
 public:
  // The last `updates` outputs begin as the last inputs, and are that very memory if nothing else
  // refers to it.
  Kernel(const char* name, Body body, size_t updates = 0)
      : Primitive(mx::default_stream(mx::Device::cpu)),
        name_(name),
        body_(std::move(body)),
        updates_(updates) {}

  const char* name() const override { return name_; }
  const Body& body() const { return body_; }
  bool is_pure() const { return !updates_; }

  std::optional<Matmul> matmul;

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    Buffers in, out;
    std::vector<Strided> strided;
    for (const mx::array& a : inputs) {
      if (!a.flags().row_contiguous)
        strided.push_back({in.size(), a.itemsize(), a.nbytes(), a.shape(), a.strides()});
      in.push_back(buffer_of(a));
    }
    // Each output has its own list of the inputs, which would make them all look shared.
    for (mx::array& a : outputs)
      if (updates_ && &a.inputs() != &inputs) a.inputs().clear();
    std::vector<Copy> shared;
    for (mx::array& a : outputs) {
      const size_t left = outputs.size() - out.size(), input = inputs.size() - left;
      if (left <= updates_ && inputs[input].is_donatable() &&
          inputs[input].flags().row_contiguous) {
        a.copy_shared_buffer(inputs[input]);
      } else {
        a.set_data(mx::allocator::malloc(a.nbytes()));
        if (left <= updates_) shared.push_back({input, a.data<char>(), a.nbytes()});
      }
      out.push_back(buffer_of(a));
    }
    if (outputs[0].size() == 0) return;
    // MLX keeps the arrays' memory alive until the task has run.
    mx::cpu::get_command_encoder(stream()).dispatch([body = body_, shared = std::move(shared),
                                                     in = std::move(in), out = std::move(out),
                                                     strided = std::move(strided)]() mutable {
      std::vector<std::unique_ptr<char[]>> copies;
      for (const Strided& s : strided) {
        char* dense = copies.emplace_back(new char[s.bytes]).get();
        s.copy(in[s.input].as<char>(), dense);
        in[s.input].data = dense;
      }
      for (const Copy& copy : shared) std::memcpy(copy.to, in[copy.input].data, copy.bytes);
      body(in, out);
    });
  }

  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override {
    throw std::runtime_error("Quickset's CPU kernels do not run on the GPU");
  }

 private:
  struct Copy {
    size_t input;
    char* to;
    size_t bytes;
  };

  const char* name_;
  Body body_;
  size_t updates_;
};

inline mx::array launch(const char* name, mx::Shape shape, mx::Dtype dtype,
                        std::vector<mx::array> inputs, Body body) {
  return mx::array(std::move(shape), dtype, std::make_shared<Kernel>(name, std::move(body)),
                   std::move(inputs));
}

// After the outputs of these shapes come the last `updates` inputs, as the kernel leaves them.
inline std::vector<mx::array> launch_several(const char* name, std::vector<mx::Shape> shapes,
                                             std::vector<mx::Dtype> dtypes,
                                             const std::vector<mx::array>& inputs, Body body,
                                             size_t updates = 0) {
  for (const mx::array& input : std::span(inputs).last(updates))
    shapes.push_back(input.shape()), dtypes.push_back(input.dtype());
  auto kernel = std::make_shared<Kernel>(name, std::move(body), updates);
  return mx::array::make_arrays(std::move(shapes), dtypes, kernel, inputs);
}

}  // namespace quickset
