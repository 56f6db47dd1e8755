// One graph made ready for one device: its plan, its weights, and the kernels and recordings that calls have needed.
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>

#include "base/thread_pool.hpp"
#include "plan/state.hpp"
#include "runtime/buckets.hpp"
#include "runtime/recording_pool.hpp"

namespace pumice::runtime {

/// Safe to run from several threads. The compiler must outlive it.
class Executable {
 public:
  /// The graph must have no dead nodes.
  Executable(Compiler& compiler, const Graph& graph, Precision precision, SizeOutlook outlook = {},
             std::span<const plan::Feedback> feedback = {});

  const plan::Plan& plan() const { return plan_; }
  const SizeOutlook& outlook() const { return outlook_; }

  // For a plan with no state. State has recordings of its own, since they name its buffers.

  /// Builds and records ahead of a first call with these sizes, for good.
  void prepare(std::span<const int64_t> symbols);
  std::vector<Array> run(const Call& call);
  const RecordingPool& pool() const { return pool_; }

  /// The kernels for these sizes, built if they are new. Those that are built to be `reserved` are never dropped.
  std::shared_ptr<const KernelSet> kernels_for(std::span<const int64_t> symbols, bool reserved = false);
  /// `state` has a buffer for each of the plan's states.
  std::unique_ptr<Recording> record(std::shared_ptr<const KernelSet> kernels, Destination destination,
                                    std::span<const std::shared_ptr<hal::Buffer>> state = {});
  uint64_t recordings_made() const { return recordings_made_; }

 private:
  Compiler& compiler_;
  SizeOutlook outlook_;
  plan::Plan plan_;
  std::vector<hal::BufferRange> weights_;
  ThreadPool copiers_;

  std::mutex mutex_;
  std::list<std::shared_ptr<const KernelSet>> kernel_sets_;  // the most recently used first
  RecordingPool pool_;
  std::atomic<uint64_t> recordings_made_ = 0;
};

}  // namespace pumice::runtime
