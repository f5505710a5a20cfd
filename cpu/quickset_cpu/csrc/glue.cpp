#include "glue.h"

#include <bit>

#include "functions.h"
#include "threads.h"

namespace quickset {
namespace {

constexpr int kRun = 1024;  // items that are widened to float at a time

void read_run(Buffer from, int64_t stride, int count, float* to) {
  if (stride == 1) return read_floats(from, 0, count, to);
  with_type(from.dtype, [&]<class T>(T) {
    const auto at = [&](int i) { return load(from.as<T>() + i * stride, 1)[0]; };
    if (stride == 0) return void(std::fill_n(to, count, at(0)));
    for (int i = 0; i < count; ++i) to[i] = at(i);
  });
}

template <class Function>
Vec each_lane(Vec a, Vec b, Function f) {
  for (int i = 0; i < kLanes; ++i) a[i] = f(a[i], b[i]);
  return a;
}

// The approximate GELU cubes its input, and that must not cost a call for each item.
Vec power(Vec a, Vec b) {
  if (lane_max(max(b - 3.0f, 3.0f - b)) == 0) return a * a * a;
  return each_lane(a, b, [](float x, float y) { return y == 3 ? x * x * x : std::pow(x, y); });
}

float log_add_exp(float a, float b) {
  const float high = std::max(a, b), low = std::min(a, b);
  return std::isinf(high) ? high : high + std::log1p(std::exp(low - high));
}

// Both buffers have room for whole vectors. The result replaces a.
void apply(Op op, float* a, const float* b, int count) {
  const auto run = [&](auto f) {
    for (int i = 0; i < count; i += kLanes) store(a + i, f(load(a + i), load(b + i)));
  };
  const auto root = [](Vec x) {
    return each_lane(x, x, [](float y, float) { return std::sqrt(y); });
  };
  switch (op) {
    case Op::convert:
      return;
    case Op::negative:
      return run([](Vec x, Vec) { return -x; });
    case Op::abs:
      return run([](Vec x, Vec) { return Vec(Words(x) & 0x7fffffff); });
    case Op::square:
      return run([](Vec x, Vec) { return x * x; });
    case Op::sqrt:
      return run([&](Vec x, Vec) { return root(x); });
    case Op::rsqrt:
      return run([&](Vec x, Vec) { return 1.0f / root(x); });
    case Op::exp:
      return run([](Vec x, Vec) { return exp(x); });
    case Op::tanh:
      return run([](Vec x, Vec) { return tanh(x); });
    case Op::sigmoid:
      return run([](Vec x, Vec) { return 1.0f / (exp(-x) + 1.0f); });
    case Op::add:
      return run([](Vec x, Vec y) { return x + y; });
    case Op::subtract:
      return run([](Vec x, Vec y) { return x - y; });
    case Op::multiply:
      return run([](Vec x, Vec y) { return x * y; });
    case Op::divide:
      return run([](Vec x, Vec y) { return x / y; });
    case Op::maximum:
      return run([](Vec x, Vec y) { return x < y ? y : x; });
    case Op::minimum:
      return run([](Vec x, Vec y) { return x > y ? y : x; });
    case Op::power:
      return run(power);
    case Op::log_add_exp:
      return run([](Vec x, Vec y) { return each_lane(x, y, log_add_exp); });
  }
}

// Calls body(offsets, count) for runs of the innermost axis. Short rows share a task.
template <class Body>
void for_runs(const Loop& loop, Body body) {
  const int64_t width = loop.width(), runs = ceil_div(width, kRun), total = loop.rows() * runs;
  const int together = std::max<int64_t>(1, 4 * kRun / std::min<int64_t>(width, kRun));
  parallel_for(ceil_div(total, together), loop.rows() * width / 2, [&](int64_t task) {
    for (int64_t i = task * together; i < std::min(total, (task + 1) * together); ++i) {
      const int64_t start = i % runs * kRun;
      std::array<int64_t, 3> at = loop.offsets(i / runs);
      for (int array = 0; array < 3; ++array) at[array] += start * loop.stride(array);
      body(at, int(std::min<int64_t>(kRun, width - start)));
    }
  });
}

}  // namespace

Loop::Loop(const Axes& shape, const Axes& out, const Axes& a, const Axes& b) {
  const Axes* given[] = {&out, &a, &b};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    bool merges = !shape_.empty();
    for (int i = 0; i < 3 && merges; ++i)
      merges = strides_[i].back() == (*given[i])[axis] * shape[axis];
    if (!merges) shape_.push_back(1);
    shape_.back() *= shape[axis];
    for (int i = 0; i < 3; ++i) {
      if (merges) strides_[i].pop_back();
      strides_[i].push_back((*given[i])[axis]);
    }
  }
  if (shape_.empty()) {
    shape_ = {1};
    for (Axes& strides : strides_) strides = {1};
  }
  for (size_t axis = 0; axis + 1 < shape_.size(); ++axis) rows_ *= shape_[axis];
}

std::array<int64_t, 3> Loop::offsets(int64_t row) const {
  std::array<int64_t, 3> at{};
  for (int axis = int(shape_.size()) - 2; axis >= 0; row /= shape_[axis--])
    for (int i = 0; i < 3; ++i) at[i] += row % shape_[axis] * strides_[i][axis];
  return at;
}

void elementwise(Op op, const Loop& loop, Buffer a, Buffer b, Buffer out) {
  for_runs(loop, [&](std::array<int64_t, 3> at, int count) {
    alignas(64) float x[kRun + kLanes], y[kRun + kLanes];
    const bool is_binary = op >= Op::add;
    read_run(a + at[1], loop.stride(1), count, x), store(x + count, splat(1));
    if (is_binary) read_run(b + at[2], loop.stride(2), count, y), store(y + count, splat(y[0]));
    apply(op, x, is_binary ? y : x, count);
    write_floats(x, count, out, at[0]);
  });
}

void copy_items(const Loop& loop, int item_bytes, const void* from, void* to) {
  for_runs(loop, [&](std::array<int64_t, 3> at, int count) {
    const char* source = static_cast<const char*>(from) + at[1] * item_bytes;
    char* target = static_cast<char*>(to) + at[0] * item_bytes;
    if (loop.stride(0) == 1 && loop.stride(1) == 1)
      return void(std::memcpy(target, source, count * item_bytes));
    with_value<1, 2, 4, 8>(item_bytes, [&](auto bytes) {
      for (int64_t i = 0; i < count; ++i)
        std::memcpy(target + i * loop.stride(0) * bytes(), source + i * loop.stride(1) * bytes(),
                    bytes());
    });
  });
}

void dot_rows(Buffer x, int rows, int width, Buffer weight, int outputs, Buffer out) {
  with_type(x.dtype, [&]<class T>(T) {
    parallel_for(outputs, size_t(rows) * outputs * width, [&](size_t o) {
      for (size_t r = 0; r < size_t(rows); ++r) {
        const T *row = x.as<T>() + r * width, *w = weight.as<T>() + o * width;
        Vec sums[4] = {};
        for (int i = 0; i < width; i += 4 * kLanes)
          for (int j = 0, at = i; j < 4; ++j, at += kLanes)
            sums[j] = fma(load(row + at, width - at), load(w + at, width - at), sums[j]);
        store(out.as<T>() + r * outputs + o, splat(lane_sum(sums[0] + sums[1] + sums[2] + sums[3])),
              1);
      }
    });
  });
}

void softmax(Buffer x, int rows, int width, Buffer out) {
  parallel_for(rows, size_t(rows) * width * 4, [&](size_t r) {
    static thread_local std::vector<float> buffer;
    float* row = scratch(buffer, width);
    read_floats(x, r * width, width, row);
    const float total = exponentiate(row, width, max_of(row, width), 1, row);
    for (int i = 0; i < width; ++i) row[i] /= total;
    write_floats(row, width, out, r * width);
  });
}

void sum_axis(Buffer x, int outer, int count, int inner, Buffer out) {
  with_type(x.dtype, [&]<class T>(T) {
    parallel_for(outer, size_t(outer) * count * inner / 2, [&](size_t o) {
      const T* from = x.as<T>() + o * count * inner;
      if (inner == 1) {
        Vec sum{};
        for (int k = 0; k < count; k += kLanes) sum += load(from + k, count - k);
        return store(out.as<T>() + o, splat(lane_sum(sum)), 1);
      }
      for (int i = 0; i < inner; i += kLanes) {
        Vec sum{};
        for (size_t k = 0; k < size_t(count); ++k) sum += load(from + k * inner + i, inner - i);
        store(out.as<T>() + o * inner + i, sum, inner - i);
      }
    });
  });
}

void argsort(Buffer x, int rows, int width, uint32_t* out) {
  parallel_for(rows, size_t(rows) * width * 16, [&](size_t r) {
    static thread_local std::vector<float> floats;
    static thread_local std::vector<uint64_t> words;
    float* row = scratch(floats, width);
    uint64_t* keys = scratch(words, width);
    read_floats(x, r * width, width, row);
    // As integers that rise with the floats, so that even a NaN has its place.
    for (int i = 0; i < width; ++i) {
      const uint32_t bits = std::bit_cast<uint32_t>(row[i] + 0.0f);
      keys[i] = uint64_t(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | i;
    }
    std::sort(keys, keys + width);
    std::copy_n(keys, width, out + r * width);
  });
}

void take(const void* from, int rows, int width, size_t item_bytes, const int32_t* places,
          int count, void* to) {
  for (size_t i = 0; i < size_t(rows) * count; ++i) {
    const int place = std::clamp(places[i] < 0 ? places[i] + width : places[i], 0, width - 1);
    std::memcpy(static_cast<char*>(to) + i * item_bytes,
                static_cast<const char*>(from) + (i / count * width + place) * item_bytes,
                item_bytes);
  }
}

}  // namespace quickset
