// Runs a grid one threadgroup at a time. Each GPU thread is a fiber, which runs until it has to
// wait. A SIMD-group gets as far ahead of the others as it can, so a missing barrier shows.

#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include "runtime.h"

#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

namespace shim {
namespace {

constexpr unsigned kMaxThreads = 1024;
constexpr size_t kStackBytes = 64 << 10, kSharedBytes = 32 << 10;

enum State { kReady, kExchanging, kAtBarrier, kDone };

struct Fiber {
  jmp_buf context;
  bool started;
  State state;
  int line;
  Thread thread;
  Posted posted;
};

Fiber fibers[kMaxThreads], *current;
jmp_buf scheduler;
Kernel kernel;
const Buffer* buffers;
const char* failure;
Posted exchanged[kLanes];
alignas(16) char shared[kSharedBytes];
size_t shared_used;
Buffer declared[64];

void wait(State state, int line) {
  current->state = state;
  current->line = line;
  if (!_setjmp(current->context)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    kernel(buffers, current->thread);
    wait(kDone, 0);
  }
}

// ucontext only makes the stack, since each of its switches is a system call.
void resume(unsigned index) {
  static void* stacks[kMaxThreads];
  static ucontext_t entry;
  current = &fibers[index];
  if (_setjmp(scheduler)) return;
  if (current->started) _longjmp(current->context, 1);
  current->started = true;
  if (!stacks[index]) stacks[index] = malloc(kStackBytes);
  getcontext(&entry);
  entry.uc_stack.ss_sp = stacks[index];
  entry.uc_stack.ss_size = kStackBytes;
  makecontext(&entry, fiber_main, 0);
  setcontext(&entry);
}

// If any of these threads waits in `state`, all must, and at the same line. Lets them go on.
bool release(unsigned first, unsigned count, State state, const char* divergence) {
  unsigned waiting = 0, together = 0;
  for (unsigned i = first; i < first + count; i++) {
    waiting += fibers[i].state == state;
    together += fibers[i].state == state && fibers[i].line == fibers[first].line;
  }
  if (!waiting) return false;
  if (together < (state == kExchanging ? kLanes : count)) {
    failure = divergence;
    return false;
  }
  for (unsigned i = first; i < first + count; i++) fibers[i].state = kReady;
  return true;
}

void run_simd_group(unsigned first, unsigned count, bool reversed) {
  do {
    for (unsigned i = 0; i < count && !failure; i++) resume(first + (reversed ? count - 1 - i : i));
    for (unsigned i = 0; i < count; i++) exchanged[i] = fibers[first + i].posted;
  } while (!failure && release(first, count, kExchanging, "not all lanes reach a SIMD operation"));
}

void run_threadgroup(uint3 at, uint3 full, uint3 grid, bool reversed) {
  const uint3 origin{at.x * full.x, at.y * full.y, at.z * full.z};
  unsigned count = 0;
  for (unsigned z = 0; z < full.z && origin.z + z < grid.z; z++)
    for (unsigned y = 0; y < full.y && origin.y + y < grid.y; y++)
      for (unsigned x = 0; x < full.x && origin.x + x < grid.x; x++, count++) {
        const uint3 position{origin.x + x, origin.y + y, origin.z + z};
        fibers[count].thread = {position, {x, y, z}, at, count, count % kLanes, count / kLanes};
      }
  memset(shared, 0xff, shared_used);  // NaN in every float type
  const unsigned groups = (count + kLanes - 1) / kLanes;
  do {
    for (unsigned i = 0; i < groups && !failure; i++) {
      const unsigned first = kLanes * (reversed ? groups - 1 - i : i);
      run_simd_group(first, count - first < kLanes ? count - first : kLanes, reversed);
    }
  } while (!failure && release(0, count, kAtBarrier, "not all threads reach a barrier"));
}

}  // namespace

const Posted* exchange(Posted mine, int line) {
  current->posted = mine;
  wait(kExchanging, line);
  return exchanged;
}

void barrier(int line) { wait(kAtBarrier, line); }

unsigned lane() { return current->thread.thread_index_in_simdgroup; }

Buffer threadgroup_memory(size_t bytes, int declaration) {
  if (!declared[declaration].data) {
    if (shared_used + bytes > kSharedBytes) fail("over 32 KB of threadgroup memory");
    declared[declaration] = {static_cast<char*>(memset(shared + shared_used, 0xff, bytes)), bytes};
    shared_used += (bytes + 15) / 16 * 16;
  }
  return declared[declaration];
}

void fail(const char* why) {
  failure = why;
  _longjmp(scheduler, 1);
}

const char* dispatch(Kernel function, const Buffer* bound, uint3 grid, uint3 group, bool reversed) {
  if (group.x * group.y * group.z > kMaxThreads) return "over 1024 threads in a threadgroup";
  kernel = function, buffers = bound, failure = nullptr, shared_used = 0;
  memset(declared, 0, sizeof declared);
  for (unsigned z = 0; z * group.z < grid.z; z++)
    for (unsigned y = 0; y * group.y < grid.y; y++)
      for (unsigned x = 0; x * group.x < grid.x && !failure; x++)
        run_threadgroup({x, y, z}, group, grid, reversed);
  if (failure)
    for (Fiber& fiber : fibers) fiber.started = false;  // some are in the middle of the kernel
  return failure;
}

}  // namespace shim
