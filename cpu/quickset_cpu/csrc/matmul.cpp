// x @ weight.T for one row or hundreds, reading the weights from memory once.
//
// Weights are packed at load into panels of kPanel outputs. Within a panel they run input by
// input, so that a thread reads one unbroken stream. Two 16-bit inputs share a word in bf16:
//
//   bf16: [panel][input / 2][output][input % 2]      f16, f32: [panel][input][output]
#include <sys/mman.h>

#include "threads.h"
#include "tile.h"

#if defined(QUICKSET_AVX512) && defined(__AVX512BF16__)
#define QUICKSET_BF16_DOT
#endif

namespace quickset {
namespace {

constexpr int kLine = 64;
constexpr int kBlockBytes = 16384;  // of weights: stays in L1 while every tile of rows uses it

template <class W>
constexpr int kInputsPerWord = std::is_same_v<W, bf16> ? 2 : 1;

int padded_inputs(int inputs) { return round_up(inputs, 2); }

template <class W>
size_t packed_index(int inputs, int output, int input) {
  constexpr int n = kInputsPerWord<W>;
  const size_t panel = size_t(output / kPanel) * padded_inputs(inputs) * kPanel;
  return panel + (size_t(input / n) * kPanel + output % kPanel) * n + input % n;
}

// The panels start at the buffer's first cache line.
template <class W>
W* panels(Packed weight) {
  return weight.buffer.as<W>() + -reinterpret_cast<size_t>(weight.buffer.data) % kLine / sizeof(W);
}

// A step adds two inputs to a tile. It reads x as [kWords][Rows] words of type float.
template <class W>
struct WidenedStep {
  using Weight = W;
  static constexpr int kWords = 2;

  static void stage(Buffer x, size_t start, int inputs, float* words) {
    read_floats(x, start, inputs, words);
  }

  template <int Rows>
  static QUICKSET_INLINE void add(Tile<Rows>& tile, const float* x, const W* w) {
    if constexpr (std::is_same_v<W, bf16>) {
      tile.add(x, 1, Vec(read<Words>(w) << 16), Vec(read<Words>(w + kPanel) << 16));
      asm volatile("" : "+r"(w));  // load the weights again: holding them would spill a sum on AVX2
      tile.add(x + Rows, 1, Vec(read<Words>(w) >> 16 << 16),
               Vec(read<Words>(w + kPanel) >> 16 << 16));
    } else {
      tile.add(x, 1, load(w), load(w + kLanes));
      tile.add(x + Rows, 1, load(w + kPanel), load(w + kPanel + kLanes));
    }
  }
};

#ifdef QUICKSET_BF16_DOT
// With bf16 on both sides, one instruction takes a pair of inputs and nothing is widened.
struct PairStep {
  using Weight = bf16;
  static constexpr int kWords = 1;

  static void stage(Buffer x, size_t start, int inputs, float* words) {
    std::memcpy(words, x.as<bf16>() + start, inputs * sizeof(bf16));
  }

  template <int Rows>
  static QUICKSET_INLINE void add(Tile<Rows>& tile, const float* x, const bf16* w) {
    const auto left = read<__m512bh>(w), right = read<__m512bh>(w + kPanel);
    QUICKSET_UNROLL for (int r = 0; r < Rows; ++r) {
      const auto pair = __m512bh(_mm512_set1_epi32(read<int32_t>(x + r)));
      tile.left[r] = _mm512_dpbf16_ps(tile.left[r], left, pair);
      tile.right[r] = _mm512_dpbf16_ps(tile.right[r], right, pair);
    }
  }
};
#endif

// Lays x out as [tile][word][row of the tile], the order in which the steps read it.
template <class Step>
const float* stage_rows(Buffer x, Tiling tiling, int inputs) {
  static thread_local std::vector<float> all_rows, one_row;
  const size_t words = padded_inputs(inputs) / 2 * Step::kWords;
  float* staged = scratch(all_rows, tiling.rows * words);
  parallel_for(tiling.count, tiling.rows * words, [&](int t) {
    const int first = tiling.first(t), height = tiling.height(t);
    float *row = scratch(one_row, words), *tile = staged + first * words;
    for (int r = 0; r < height; ++r) {
      row[words - 1] = 0;
      Step::stage(x, size_t(first + r) * inputs, inputs, row);
      for (size_t i = 0; i < words; ++i) tile[i * height + r] = row[i];
    }
  });
  return staged;
}

// Adds `steps` steps to one tile, and meanwhile prefetches from `ahead` on, `pace` bytes a step.
template <class Step, int Rows>
__attribute__((noinline)) void run_tile(float* sums, const float* x,
                                        const typename Step::Weight* w, int steps,
                                        const char* ahead, int pace) {
  Tile<Rows> tile(sums, kPanel);
  for (int s = 0; s < steps; ++s, x += Step::kWords * Rows, w += 2 * kPanel, ahead += pace) {
    for (size_t line = 0; line < 2 * kPanel * sizeof(*w); line += kLine)
      __builtin_prefetch(ahead + line, 0, 2);
    Step::add(tile, x, w);
  }
  tile.save(sums, kPanel);
}

template <class Step>
void multiply(Buffer x, int rows, Packed weight, Buffer bias, Buffer out) {
  using W = typename Step::Weight;
  constexpr int kStepBytes = 2 * kPanel * sizeof(W), kBlockSteps = kBlockBytes / kStepBytes;
  const Tiling tiling(rows);
  const int steps = padded_inputs(weight.inputs) / 2;
  const float* staged = stage_rows<Step>(x, tiling, weight.inputs);
  // Each tile prefetches its part of the next block, so memory stays busy during the arithmetic.
  const int pace = ceil_div(kStepBytes, tiling.count);

  const size_t work = size_t(rows) * weight.outputs * weight.inputs;
  parallel_for(ceil_div(weight.outputs, kPanel), work, [&](int panel) {
    static thread_local std::vector<float> buffer;
    const int output = panel * kPanel, width = std::min(kPanel, weight.outputs - output);
    float start[kPanel] = {}, *sums = scratch(buffer, size_t(rows) * kPanel);
    if (bias.data) read_floats(bias, output, width, start);
    for (int r = 0; r < rows; ++r) std::memcpy(sums + r * kPanel, start, sizeof start);

    for (int step = 0; step < steps; step += kBlockSteps) {
      const W* block = panels<W>(weight) + packed_index<W>(weight.inputs, output, 2 * step);
      const int length = std::min(kBlockSteps, steps - step);
      for (int t = 0, first = 0; t < tiling.count; ++t) {
        const int height = tiling.height(t);
        const float* words = staged + (size_t(first) * steps + step * height) * Step::kWords;
        const char* ahead = reinterpret_cast<const char*>(block) + kBlockBytes + t * length * pace;
        with_height(height, [&](auto tile_rows) {
          run_tile<Step, tile_rows()>(sums + first * kPanel, words, block, length, ahead, pace);
        });
        first += height;
      }
    }
    for (int r = 0; r < rows; ++r)
      write_floats(sums + r * kPanel, width, out, size_t(r) * weight.outputs + output);
  });
}

// Streaming gigabytes through small pages costs a page walk every 4 KB. Discards the contents.
void ask_for_huge_pages(void* data, size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kPage = 1 << 16;  // a multiple of every common page size
  const size_t begin = round_up(reinterpret_cast<size_t>(data), kPage);
  const size_t end = (reinterpret_cast<size_t>(data) + bytes) / kPage * kPage;
  if (begin >= end) return;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_DONTNEED);
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace

const char* instruction_set() {
#if defined(QUICKSET_BF16_DOT)
  return "avx512-bf16";
#elif defined(QUICKSET_AVX512)
  return "avx512";
#elif defined(QUICKSET_AVX2)
  return "avx2";
#else
  return "portable";
#endif
}

std::array<int, 2> packed_shape(int outputs, int inputs) {
  return {round_up(outputs, kPanel) + ceil_div(kLine, inputs), padded_inputs(inputs)};
}

void pack(Buffer weight, Packed out) {
  with_type(weight.dtype, [&]<class W>(W) {
    const size_t size = size_t(out.outputs) * out.inputs;
    ask_for_huge_pages(out.buffer.data, size * sizeof(W));
    parallel_for(ceil_div(out.outputs, kPanel), size, [&](int panel) {
      const int first = panel * kPanel, width = std::min(kPanel, out.outputs - first);
      W* to = panels<W>(out) + packed_index<W>(out.inputs, first, 0);
      std::fill_n(to, kPanel * padded_inputs(out.inputs), W{});
      for (int o = 0; o < width; ++o) {
        const W* from = weight.as<W>() + size_t(first + o) * out.inputs;
        for (int i = 0; i < out.inputs; ++i) to[packed_index<W>(0, o, i)] = from[i];
      }
    });
  });
}

void unpack_rows(Packed weight, const int32_t* ids, int count, Buffer out) {
  with_type(out.dtype, [&]<class W>(W) {
    parallel_for(count, size_t(count) * weight.inputs, [&](int r) {
      const int output = std::clamp(ids[r], 0, weight.outputs - 1);
      W* to = out.as<W>() + size_t(r) * weight.inputs;
      for (int i = 0; i < weight.inputs; ++i)
        to[i] = panels<W>(weight)[packed_index<W>(weight.inputs, output, i)];
    });
  });
}

void matmul(Buffer x, int rows, Packed weight, Buffer bias, Buffer out) {
#ifdef QUICKSET_BF16_DOT
  if (x.dtype == Dtype::bf16 && weight.buffer.dtype == Dtype::bf16)
    return multiply<PairStep>(x, rows, weight, bias, out);
#endif
  with_type(weight.buffer.dtype,
            [&]<class W>(W) { multiply<WidenedStep<W>>(x, rows, weight, bias, out); });
}

}  // namespace quickset
