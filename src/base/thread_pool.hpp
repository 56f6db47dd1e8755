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

  /// Calls `task(index, workspace)` for each index below `count`, and rethrows the first exception once all threads
  /// have stopped. `workspace` is `workspace_bytes` of aligned memory with undefined contents, which is the thread's
  /// own and so stays in its cache.
  ///
  /// Each thread starts on its own run of the indices, the same in every call, and then helps the others. A call
  /// that finds the pool in use, by another thread or by its own, runs its tasks alone.
  template <typename Task>
  void parallel_for(int64_t count, size_t workspace_bytes, const Task& task) {
    const auto call = [](const void* context, int64_t index, std::byte* workspace) {
      (*static_cast<const Task*>(context))(index, workspace);
    };
    run({.count = count, .workspace_bytes = workspace_bytes, .context = &task, .call = call});
  }

 private:
  struct Job {
    int64_t count = 0;
    size_t workspace_bytes = 0;
    const void* context = nullptr;
    void (*call)(const void* context, int64_t index, std::byte* workspace) = nullptr;
  };
  class Crew;

  void run(const Job& job);
  Crew& crew();

  int size_;
  std::atomic<Crew*> crew_;  // owned; replaced after a fork, where no lock can be trusted
};

}  // namespace pumice
