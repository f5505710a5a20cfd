// What a shimmed kernel asks of the scheduler in runtime.cpp.
#pragma once

#include <stddef.h>
#include <stdint.h>

struct uint3 {
  unsigned x, y, z;
};

namespace shim {

constexpr int kLanes = 32;

// The attributes that MLX may put into a signature, under their Metal names.
struct Thread {
  uint3 thread_position_in_grid, thread_position_in_threadgroup, threadgroup_position_in_grid;
  unsigned thread_index_in_threadgroup, thread_index_in_simdgroup, simdgroup_index_in_threadgroup;
};

struct Buffer {
  char* data;
  size_t bytes;
};

struct Posted {
  float values[4];
};

using Kernel = void (*)(const Buffer*, const Thread&);

// Waits until all 32 lanes have posted at the same source line, and returns what each has.
const Posted* exchange(Posted mine, int line);
void barrier(int line);
unsigned lane();
Buffer threadgroup_memory(size_t bytes, int declaration);
[[noreturn]] void fail(const char* why);

// Returns why the launch failed, or null.
const char* dispatch(Kernel, const Buffer*, uint3 grid, uint3 group, bool reversed);

}  // namespace shim
