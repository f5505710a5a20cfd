// The small ops between the matmuls. Stock MLX runs each as a chain of scalar loops on the CPU.
#include "functions.h"
#include "threads.h"

namespace quickset {

void rms_norm(Buffer x, int rows, int width, Buffer weight, float eps, Buffer out) {
  with_type(out.dtype, [&]<class T>(T) {
    parallel_for(rows, size_t(rows) * width, [&](int r) {
      const T* from = x.as<T>() + size_t(r) * width;
      T* to = out.as<T>() + size_t(r) * width;
      Vec squares{};
      for (int i = 0; i < width; i += kLanes) {
        const Vec v = load(from + i, width - i);
        squares = fma(v, v, squares);
      }
      const float scale = 1 / std::sqrt(lane_sum(squares) / width + eps);
      for (int i = 0; i < width; i += kLanes) {
        const Vec gain = weight.data ? load(weight.as<T>() + i, width - i) : splat(1);
        store(to + i, load(from + i, width - i) * scale * gain, width - i);
      }
    });
  });
}

void add_norm(Buffer x, Buffer y, int rows, int width, Buffer weight, Buffer bias, float eps,
              Buffer out) {
  with_type(out.dtype, [&]<class T>(T) {
    parallel_for(rows, size_t(rows) * width * 4, [&](int r) {
      const size_t start = size_t(r) * width;
      const auto at = [&](Buffer b, size_t row, int i) {
        return load(b.as<T>() + row + i, width - i);
      };
      Vec sum{}, squares{};
      for (int i = 0; i < width; i += kLanes) sum += at(x, start, i) + at(y, start, i);
      const float mean = lane_sum(sum) / width;
      const auto centred = [&](int i) {
        return lane_numbers() < width - i ? at(x, start, i) + at(y, start, i) - mean : Vec{};
      };
      for (int i = 0; i < width; i += kLanes) squares = fma(centred(i), centred(i), squares);
      const float scale = 1 / std::sqrt(lane_sum(squares) / width + eps);
      for (int i = 0; i < width; i += kLanes)
        store(out.as<T>() + start + i, fma(centred(i) * scale, at(weight, 0, i), at(bias, 0, i)),
              width - i);
    });
  });
}

void gelu(Buffer x, int rows, int width, bool tanh, Buffer out) {
  with_type(out.dtype, [&]<class T>(T) {
    parallel_for(rows, size_t(rows) * width * 4, [&](int r) {
      const size_t start = size_t(r) * width;
      for (int i = 0; i < width; i += kLanes) {
        const Vec v = load(x.as<T>() + start + i, width - i);
        store(out.as<T>() + start + i, tanh ? gelu_tanh(v) : gelu(v), width - i);
      }
    });
  });
}

void swiglu(Buffer gate, Buffer x, size_t size, Buffer out) {
  constexpr int kChunk = 4096;
  with_type(out.dtype, [&]<class T>(T) {
    parallel_for(ceil_div(size, kChunk), 2 * size, [&](int chunk) {
      const ptrdiff_t begin = ptrdiff_t(chunk) * kChunk;
      const ptrdiff_t end = std::min<ptrdiff_t>(size, begin + kChunk);
      for (ptrdiff_t i = begin; i < end; i += kLanes) {
        const Vec g = load(gate.as<T>() + i, end - i);
        store(out.as<T>() + i, silu(g) * load(x.as<T>() + i, end - i), end - i);
      }
    });
  });
}

void rope(const Rope& a, Buffer x, Buffer out) {
  const int pairs = a.dims / 2;
  std::vector<float> frequencies(pairs);
  const float decay = a.periods ? 0 : -std::log(a.base) / pairs;
  for (int i = 0; i < pairs; ++i)
    frequencies[i] = a.periods ? 1 / a.periods[i] : std::exp(i * decay);

  parallel_for(a.rows, size_t(a.rows) * a.heads * a.width, [&](int r) {
    static thread_local std::vector<float> buffer;
    float *head = scratch(buffer, a.width + a.dims), *cos = head + a.width, *sin = cos + pairs;
    for (int i = 0; i < pairs; ++i) {
      const float angle = a.positions[r] * a.scale * frequencies[i];
      cos[i] = std::cos(angle), sin[i] = std::sin(angle);
    }
    const auto turn = [](auto& u, auto& v, auto cos, auto sin) {
      const auto turned = u * cos - v * sin;
      v = u * sin + v * cos;
      u = turned;
    };
    for (int h = 0; h < a.heads; ++h) {
      const size_t start = (size_t(h) * a.rows + r) * a.width;
      __builtin_prefetch((x + (start + 4 * size_t(a.rows) * a.width)).data);
      read_floats(x, start, a.width, head);
      for (int i = 0; i < pairs && a.interleaved; ++i)
        turn(head[2 * i], head[2 * i + 1], cos[i], sin[i]);
      for (int i = 0; i < pairs && !a.interleaved; i += kLanes) {
        const int left = pairs - i;
        Vec u = load(head + i, left), v = load(head + pairs + i, left);
        turn(u, v, load(cos + i, left), load(sin + i, left));
        store(head + i, u, left), store(head + pairs + i, v, left);
      }
      write_floats(head, a.width, out, start);
    }
  });
}

}  // namespace quickset
