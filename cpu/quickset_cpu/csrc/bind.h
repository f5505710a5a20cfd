// Shared by the bindings, which check shapes and types, since the kernels trust their arguments.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "primitive.h"

namespace quickset {

using mx::array;
using Optional = std::optional<array>;

struct Matrix {
  array storage;  // evaluated, so that `packed` can point into it
  Packed packed;
  mx::Dtype dtype;  // that its values count as
};

void bind_matrices(nanobind::module_& m);
void bind_tapes(nanobind::module_& m);

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

// Capsules in the place of classes, which only one build in a process could register.
template <class T>
nanobind::capsule sealed(T value) {
  return {new T(std::move(value)), typeid(T).name(),
          [](void* held) noexcept { delete static_cast<T*>(held); }};
}

template <class T>
const T& opened(const nanobind::capsule& capsule) {
  return *static_cast<const T*>(capsule.data(typeid(T).name()));
}

inline const array& floats(const array& a) {
  require(a.dtype() == mx::bfloat16 || a.dtype() == mx::float16 || a.dtype() == mx::float32,
          "the CPU kernels take bfloat16, float16 or float32");
  return a;
}

inline mx::Dtype common_type(const array& a, const Optional& b) {
  return b ? mx::promote_types(floats(a).dtype(), floats(*b).dtype()) : floats(a).dtype();
}

inline int rows_of(const array& a) { return a.size() / std::max(1, a.shape(-1)); }

inline mx::Shape with_width(mx::Shape shape, int width) {
  shape.back() = width;
  return shape;
}

inline std::vector<array> with_optional(std::vector<array> inputs, const Optional& last,
                                        mx::Dtype dtype) {
  if (last) inputs.push_back(mx::astype(*last, dtype));
  return inputs;
}

inline Buffer optional_input(const Buffers& in, size_t index) {
  return index < in.size() ? in[index] : Buffer{};
}

}  // namespace quickset
