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

// MLX stores a row as one stream of bits.
template <int Bits, int Slot>
void pack_quantised(Buffer weight, std::span<const Buffer> scales, Packed w, int panel) {
  const Geometry geometry(w);
  const int words = w.group * Bits / 32, size = Geometry::scale_bytes(w) / scales.size();
  for_outputs(w, panel, [&](int output, size_t row) {
    const uint32_t* from = weight.as<uint32_t>() + row * geometry.steps * words;
    char* header = panel_at(w, panel);
    for (int step = 0; step < geometry.steps; ++step, header += geometry.step_bytes) {
      for (size_t i = 0; i < scales.size(); ++i)
        std::copy_n(scales[i].as<char>() + (row * geometry.steps + step) * size, size,
                    header + (i * kPanel + output) * size);
      uint32_t* to = reinterpret_cast<uint32_t*>(header + geometry.header_bytes) + output;
      const auto code_of = [&](int i) {
        const int bit = i * Bits % 32;
        uint32_t code = from[i * Bits / 32] >> bit;
        if (bit + Bits > 32) code |= from[i * Bits / 32 + 1] << (32 - bit);
        return code & ((1 << Bits) - 1);
      };
      for (const uint32_t* end = from + words; from < end; from += kWholeInputs<Bits> * Bits / 32)
        pack_words<Bits, Slot>(code_of, to);
    }
  });
}

// So many inputs of one output, from steps in a format that matmul multiplies.
void unpack_steps(Packed w, const char* steps, int output, int inputs, float* to) {
  const Geometry geometry(w);
  const int slot = slot_size(w.format, w.bits);
  with_type(w.buffer.dtype, [&]<class T>(T) {
    if (w.format == Format::floats) {
      static thread_local std::vector<T> buffer;
      T* row = scratch(buffer, inputs);
      for (int i = 0; i < inputs; ++i)
        row[i] = reinterpret_cast<const T*>(steps)[float_index<T>(output, i)];
      return convert(row, to, inputs);
    }
    for (int first = 0; first < inputs; first += w.group, steps += geometry.step_bytes) {
      const T* header = reinterpret_cast<const T*>(steps);
      const uint32_t* words =
          reinterpret_cast<const uint32_t*>(steps + geometry.header_bytes) + output;
      const int8_t* factors = reinterpret_cast<const int8_t*>(header + 2 * kPanel) + output;
      const float scale = load(header + output, 1)[0], bias = load(header + kPanel + output, 1)[0];
      for (int i = 0; i < w.group; ++i) {
        const Place place = slot == 8 ? Place(i, w.bits, 8) : Place(i, w.bits, 16);
        const uint32_t word = words[place.word * kPanel] >> (place.slot + place.shift);
        const int8_t* own = factors + i * w.parts / w.group * 2 * kPanel;
        const float code = word & ((1 << w.bits) - 1);
        *to++ = w.parts > 1 ? scale * own[0] * code + bias * own[kPanel] : scale * code + bias;
      }
    }
  });
}

}  // namespace

size_t packed_bytes(Packed w) {
  const Geometry geometry(w);
  const size_t panels = w.experts * geometry.panels * geometry.panel_bytes();
  return kLine + panels + (w.format == Format::narrowed ? outlier_bytes(w) : 0);
}

std::span<char> packed_memory(Packed w) { return {panel_at(w, 0), packed_bytes(w) - kLine}; }

// Streaming gigabytes through small pages costs a page walk every 4 KB.
void ask_for_huge_pages(Packed w) {
#ifdef MADV_HUGEPAGE
  const size_t first = reinterpret_cast<size_t>(w.buffer.data), bytes = packed_bytes(w);
  constexpr size_t kPage = 1 << 16;  // a multiple of every common page size
  const size_t begin = round_up(first, kPage);
  const size_t end = (first + bytes) / kPage * kPage;
  if (begin >= end) return;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_DONTNEED);
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

void pack_floats(Buffer weight, Packed out, int panel, char* to) {
  with_type(weight.dtype, [&]<class T>(T) {
    constexpr int kRun = 64;  // inputs, so that what is written stays in L1
    for (int first = 0; first < out.inputs; first += kRun)
      for_outputs(out, panel, [&](int output, size_t row) {
        const T* from = weight.as<T>() + row * out.inputs;
        for (int i = first, end = std::min(first + kRun, out.inputs); i < end; ++i)
          reinterpret_cast<T*>(to)[float_index<T>(output, i)] = from[i];
      });
  });
}

void pack(Buffer weight, std::span<const Buffer> scales, Packed out) {
  if (out.format == Format::narrowed) return narrow(weight, out);
  const Geometry geometry(out);
  parallel_for(out.experts * geometry.panels, packed_bytes(out), [&](int panel) {
    std::memset(panel_at(out, panel), 0, geometry.panel_bytes());
    if (out.format == Format::floats) return pack_floats(weight, out, panel, panel_at(out, panel));
    with_sizes(out, [&](auto bits, auto slot) {
      pack_quantised<bits(), slot()>(weight, scales, out, panel);
    });
  });
}

void unpack_rows(Packed w, const int32_t* ids, int count, Buffer out) {
  const Packed whole = expanded(w);
  const int most = block_inputs(w), blocks = ceil_div(w.inputs, most);
  parallel_for(count, size_t(count) * w.inputs, [&](int r) {
    static thread_local std::vector<float> buffer;
    alignas(kLine) char block[2 * kBlockBytes];
    float* values = scratch(buffer, most);
    const int output = std::clamp(ids[r], 0, w.outputs - 1), panel = output / kPanel;
    Steps steps{panel_at(w, panel), 0, panel * blocks};
    for (int first = 0; first < w.inputs; first += most, ++steps.block) {
      const int inputs = std::min(most, w.inputs - first);
      const bool is_compact = whole.format != w.format;
      steps.count = ceil_div(inputs, w.group);
      if (is_compact) expand(w, steps, block, {steps.data + kBlockBytes, 64});
      unpack_steps(whole, is_compact ? block : steps.data, output % kPanel, inputs, values);
      write_floats(values, inputs, out, size_t(r) * w.inputs + first);
      steps.data += steps.count * Geometry(w).step_bytes;
    }
  });
}

}  // namespace quickset
