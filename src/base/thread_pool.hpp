// The threads that CPU kernels run on.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace pumice {

/// Workers start when first needed, spin briefly between jobs, and then sleep. A forked child starts its own.
class ThreadPool {
 public:
  /// `threads` counts the caller.
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int size() const { return size_; }

  struct Work {
    int64_t count = 0;
    int64_t grain = 1;  ///< The fewest items that are worth handing to another thread.
    size_t workspace_bytes = 0;
  };

  struct Item {
    int64_t index = 0;
    /// Aligned memory that is the thread's own, and so stays in its cache.
    std::byte* workspace = nullptr;
    /// The item that left the workspace as it is, or -1 if its contents are undefined.
    int64_t previous = -1;
  };

  /// Calls `task(item)` for each index below `work.count`, and rethrows the first exception once all have stopped.
  ///
  /// Each thread starts on its own run of the indices, the same in every call, and then helps the others. A call
  /// that finds the pool in use, by another thread or by its own, does its work alone.
  template <typename Task>
  void parallel_for(const Work& work, const Task& task) {
    run({work, &task, [](const void* context, const Item& item) { (*static_cast<const Task*>(context))(item); }});
  }

 private:
  struct Job : Work {
    const void* context = nullptr;
    void (*call)(const void* context, const Item& item) = nullptr;

    void run_items(int64_t begin, int64_t end, Item& item) const;
  };
  class Crew;

  void run(const Job& job);
  Crew& crew();

  int size_;
  std::atomic<Crew*> crew_;  // owned; replaced after a fork, where no lock can be trusted
};

}  // namespace pumice
