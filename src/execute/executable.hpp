// A compiled graph, and the recordings that calls of it have needed.
#pragma once

#include <atomic>
#include <memory>

#include "base/thread_pool.hpp"
#include "compile/compiled_graph.hpp"
#include "execute/recording_pool.hpp"

namespace pumice::execute {

/// Safe to run from several threads.
class Executable {
 public:
  explicit Executable(std::shared_ptr<compile::CompiledGraph> graph);

  compile::CompiledGraph& graph() const { return *graph_; }
  const plan::Plan& plan() const { return graph_->plan; }

  // For a plan with no state. State has recordings of its own, since they name its buffers.

  /// Builds and records ahead of a first call with these sizes, for good.
  void prepare(std::span<const int64_t> symbols);
  std::vector<Array> run(const Call& call);
  const RecordingPool& pool() const { return pool_; }

  /// `state` has a buffer for each of the plan's states.
  std::unique_ptr<Recording> record(std::shared_ptr<const compile::KernelSet> kernels, Destination destination,
                                    std::span<const std::shared_ptr<hal::Buffer>> state = {});
  uint64_t recordings_made() const { return recordings_made_; }

 private:
  std::shared_ptr<compile::CompiledGraph> graph_;
  ThreadPool copiers_;
  RecordingPool pool_;
  std::atomic<uint64_t> recordings_made_ = 0;
};

}  // namespace pumice::execute
