// A pool in which nobody waits for a worker that has not begun.
//
// The kernels share their cores with Python and with MLX's scheduler, so a worker is often late.
// OpenMP's closing barrier would wait for it; here the others take over its tasks.
#include "threads.h"

#include <atomic>
#include <chrono>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "kernels.h"

namespace quickset {
namespace {

constexpr size_t kWorthSharing = 1 << 15;
constexpr auto kSpin = std::chrono::milliseconds(2);  // spans the gap between two passes

// Yields now and then, since the thread that it waits for may need this core.
template <class Condition>
void spin_until(Condition holds) {
  for (int turn = 1; !holds(); ++turn) {
    if (turn % 128 == 0) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
}

class Pool {
 public:
  explicit Pool(int size) : shares_(size) {
    for (int i = 1; i < size; ++i) std::thread([this, i] { serve(i); }).detach();
  }

  int size() const { return shares_.size(); }

  void run(int count, const std::function<void(int)>& task) {
    const std::lock_guard one_job_at_a_time(running_);
    for (int i = 0; i < size(); ++i) {
      shares_[i].next = int64_t(count) * i / size();
      shares_[i].end = int64_t(count) * (i + 1) / size();
    }
    task_ = &task;
    ++epoch_;
    epoch_.notify_all();
    work(0);
    ++epoch_;
    spin_until([&] { return busy_ == 0; });
    if (failed_.exchange(false)) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  // Each thread starts on a run of neighbouring tasks, so that it reads memory in one stream.
  struct alignas(64) Share {
    std::atomic<int> next;
    int end;
  };

  void work(int self) {
    try {
      for (int i = 0; i < size(); ++i) {
        Share& share = shares_[(self + i) % size()];
        for (int index; (index = share.next++) < share.end;) (*task_)(index);
      }
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  void serve(int self) {
    for (unsigned seen = 0;;) {
      const auto deadline = std::chrono::steady_clock::now() + kSpin;
      spin_until([&] { return epoch_ != seen || std::chrono::steady_clock::now() > deadline; });
      epoch_.wait(seen);
      seen = epoch_;
      if (seen % 2 == 0) continue;
      ++busy_;
      if (epoch_ == seen) work(self);
      --busy_;
    }
  }

  std::vector<Share> shares_;
  std::mutex running_;
  const std::function<void(int)>* task_ = nullptr;
  std::exception_ptr failure_;
  std::atomic<bool> failed_ = false;
  alignas(64) std::atomic<unsigned> epoch_ = 0;  // odd while a job is open
  alignas(64) std::atomic<int> busy_ = 0;
};

Pool* pool = nullptr;  // never freed: its workers last as long as the process

}  // namespace

void start_threads(int count) {
  if (!pool) pool = new Pool(count);
}

int thread_count() { return pool ? pool->size() : 1; }

void parallel_for(int count, size_t work, const std::function<void(int)>& task) {
  if (thread_count() > 1 && count > 1 && work >= kWorthSharing) return pool->run(count, task);
  for (int i = 0; i < count; ++i) task(i);
}

}  // namespace quickset
