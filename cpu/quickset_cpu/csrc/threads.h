#pragma once

#include <cstddef>
#include <functional>
#include <vector>

namespace quickset {

int thread_count();

// Runs task(0) ... task(count - 1) on the caller and the workers. `work` is a rough count of the
// operations in all tasks together: small jobs are not worth sharing.
void parallel_for(int count, size_t work, const std::function<void(int)>& task);

// At least `size` elements of a buffer that is kept between calls, starting on a cache line.
template <class T>
T* scratch(std::vector<T>& buffer, size_t size) {
  constexpr size_t kLine = 64;
  if (buffer.size() < size + kLine) buffer.resize(size + kLine);
  return buffer.data() + -reinterpret_cast<size_t>(buffer.data()) % kLine / sizeof(T);
}

}  // namespace quickset
