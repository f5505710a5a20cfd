// Into the order that packed.h describes, and single rows out of it again.
#include <sys/mman.h>

#include "packed.h"
#include "threads.h"

namespace quickset {
namespace {

template <class W>
size_t float_index(int output, int input) {
  if constexpr (std::is_same_v<W, bf16>)
    return (size_t(input / 2) * kPanel + output) * 2 + input % 2;
  return size_t(input) * kPanel + output;
}

constexpr int place_in_word(int input, int bits) {
  const int half = 16 / bits;
  return (input % half * 2 + input / half) * bits;
}

template <int Bits>
uint32_t interleave_word(uint32_t word) {
  uint32_t result = 0;
  QUICKSET_UNROLL for (int i = 0; i < 32 / Bits; ++i) result |=
      (word >> i * Bits & ((1 << Bits) - 1)) << place_in_word(i, Bits);
  return result;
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

template <class T>
void pack_quantised_row(Packed w, const uint32_t* words, const T* scales, const T* biases,
                        char* panel, int output) {
  const Geometry geometry(w);
  for (int step = 0; step < geometry.steps; ++step, panel += geometry.step_bytes) {
    T* header = reinterpret_cast<T*>(panel);
    header[output] = scales[step], header[kPanel + output] = biases[step];
    uint32_t* to = reinterpret_cast<uint32_t*>(header + 2 * kPanel) + output;
    for (int i = 0; i < w.group * w.bits / 32; ++i, ++words)
      to[i * kPanel] = w.bits == 4 ? interleave_word<4>(*words) : interleave_word<8>(*words);
  }
}

template <class T>
void unpack_quantised_row(Packed w, const char* panel, int output, T* to) {
  const Geometry geometry(w);
  const int per_word = 32 / w.bits;
  for (int step = 0; step < geometry.steps; ++step, panel += geometry.step_bytes, to += w.group) {
    const T* header = reinterpret_cast<const T*>(panel);
    const uint32_t* words = reinterpret_cast<const uint32_t*>(header + 2 * kPanel) + output;
    const float scale = load(header + output, 1)[0], bias = load(header + kPanel + output, 1)[0];
    float values[kMaxGroup];
    for (int i = 0; i < w.group; ++i) {
      const uint32_t word = words[i / per_word * kPanel] >> place_in_word(i % per_word, w.bits);
      values[i] = scale * (word & ((1 << w.bits) - 1)) + bias;
    }
    convert(values, to, w.group);
  }
}

}  // namespace

std::array<int, 2> packed_shape(Packed w) {
  const Geometry geometry(w);
  const int width = geometry.panel_bytes() / kPanel / size_of(w.buffer.dtype);
  return {w.experts * geometry.panels * kPanel + ceil_div(kLine, width), width};
}

void pack(Buffer weight, Buffer scales, Buffer biases, Packed out) {
  const Geometry geometry(out);
  const int panels = out.experts * geometry.panels;
  ask_for_huge_pages(out.buffer.data, panels * geometry.panel_bytes());
  with_type(out.buffer.dtype, [&]<class T>(T) {
    parallel_for(panels, panels * geometry.panel_bytes(), [&](int panel) {
      char* to = panel_at(out, panel);
      std::memset(to, 0, geometry.panel_bytes());
      const int first = panel % geometry.panels * kPanel;
      for (int o = 0; o < std::min(kPanel, out.outputs - first); ++o) {
        const size_t row = size_t(panel / geometry.panels) * out.outputs + first + o;
        if (out.bits) {
          const size_t groups = row * geometry.steps, words = row * out.inputs * out.bits / 32;
          pack_quantised_row(out, weight.as<uint32_t>() + words, scales.as<T>() + groups,
                             biases.as<T>() + groups, to, o);
        } else {
          const T* from = weight.as<T>() + row * out.inputs;
          for (int i = 0; i < out.inputs; ++i)
            reinterpret_cast<T*>(to)[float_index<T>(o, i)] = from[i];
        }
      }
    });
  });
}

void unpack_rows(Packed w, const int32_t* ids, int count, Buffer out) {
  with_type(out.dtype, [&]<class T>(T) {
    parallel_for(count, size_t(count) * w.inputs, [&](int r) {
      const int output = std::clamp(ids[r], 0, w.outputs - 1);
      const char* panel = panel_at(w, output / kPanel);
      T* to = out.as<T>() + size_t(r) * w.inputs;
      if (w.bits) return unpack_quantised_row(w, panel, output % kPanel, to);
      for (int i = 0; i < w.inputs; ++i)
        to[i] = reinterpret_cast<const T*>(panel)[float_index<T>(output % kPanel, i)];
    });
  });
}

}  // namespace quickset
