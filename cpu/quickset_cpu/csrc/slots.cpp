// Writes to the buffers of keys and values, which are [heads, capacity, slot].
#include "simd.h"
#include "threads.h"

namespace quickset {
namespace {

void pack_slot(Buffer x, int dim, int8_t* to) {
  for (int first = 0; first < dim; first += kSlotGroup) {
    const int count = std::min(kSlotGroup, dim - first);
    float group[kSlotGroup], peak = 1e-30f;
    read_floats(x, first, count, group);
    for (int i = 0; i < count; ++i) peak = std::max(peak, std::abs(group[i]));
    const float scale = peak / 127;
    for (int i = 0; i < count; ++i) to[first + i] = int8_t(std::nearbyint(group[i] / scale));
    std::memcpy(to + dim + first / kSlotGroup * 4, &scale, 4);
  }
}

}  // namespace

void pack_slots(Buffer x, int slots, int dim, Buffer out) {
  parallel_for(slots, size_t(slots) * dim * 4, [&](size_t slot) {
    pack_slot(x + slot * dim, dim, out.as<int8_t>() + slot * packed_width(dim));
  });
}

void store_slots(const Attention& a, Buffer rows, Buffer buffer) {
  const bool is_packed = buffer.dtype == Dtype::i8;
  const int dim = a.key_dim, width = is_packed ? packed_width(dim) : dim;
  parallel_for(a.kv_heads, size_t(a.kv_heads) * a.rows * dim / 2, [&](int h) {
    const Buffer from = rows + size_t(h) * a.head_rows * dim;
    const Buffer to = buffer + (size_t(h) * a.capacity + a.past + a.nodes - a.rows) * width;
    if (!is_packed) std::memcpy(to.data, from.data, a.rows * dim * size_of(to.dtype));
    for (int r = 0; is_packed && r < a.rows; ++r)
      pack_slot(from + r * dim, dim, to.as<int8_t>() + r * width);
  });
}

void move_slots(Buffer buffer, int heads, int capacity, int width, int start,
                std::span<const int> rows) {
  for (int h = 0; h < heads; ++h) {
    const auto at = [&](int row) {
      return (buffer + (size_t(h) * capacity + start + row) * width).data;
    };
    for (int i = 0; i < int(rows.size()); ++i)
      if (rows[i] != i) std::memcpy(at(i), at(rows[i]), width * size_of(buffer.dtype));
  }
}

}  // namespace quickset
