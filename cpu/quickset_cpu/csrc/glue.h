// The kernels for what a model's own code does between the large ops: arithmetic on strided
// arrays, and the choice and mixing of experts. They keep the rule of kernels.h.
#pragma once

#include <array>
#include <vector>

#include "kernels.h"

namespace quickset {

using Axes = std::vector<int64_t>;  // a length or a stride for each axis, counted in items

// A loop over arrays of one shape: the output, and one or two inputs. It has at least one axis.
class Loop {
 public:
  // Axes are merged wherever all arrays allow it, so that the innermost is as long as can be.
  Loop(const Axes& shape, const Axes& out, const Axes& a, const Axes& b);

  int64_t width() const { return shape_.back(); }
  int64_t rows() const { return rows_; }
  int64_t stride(int array) const { return strides_[array].back(); }
  std::array<int64_t, 3> offsets(int64_t row) const;

 private:
  Axes shape_, strides_[3];
  int64_t rows_ = 1;
};

enum class Op {
  convert,
  negative,
  abs,
  square,
  sqrt,
  rsqrt,
  exp,
  tanh,
  sigmoid,
  add,
  subtract,
  multiply,
  divide,
  maximum,
  minimum,
  power,
  log_add_exp,
};

// On floats, into an output whose innermost axis is dense. An op of one input ignores b.
void elementwise(Op op, const Loop& loop, Buffer a, Buffer b, Buffer out);
void copy_items(const Loop& loop, int item_bytes, const void* from, void* to);

// x [rows, width] times the transpose of a small matrix that is not packed, such as a router's.
void dot_rows(Buffer x, int rows, int width, Buffer weight, int outputs, Buffer out);
void softmax(Buffer x, int rows, int width, Buffer out);
// Sums x [outer, count, inner] over its middle axis.
void sum_axis(Buffer x, int outer, int count, int inner, Buffer out);
// The places of each row's items in rising order. Among equals, the earlier comes first.
void argsort(Buffer x, int rows, int width, uint32_t* out);
// From [rows, width] items, each row takes the `count` that its places name.
void take(const void* from, int rows, int width, size_t item_bytes, const int32_t* places,
          int count, void* to);

}  // namespace quickset
