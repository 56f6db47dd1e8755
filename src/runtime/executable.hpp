// One graph made ready for one device: its plan, its weights, and a pool of recordings.
#pragma once

#include <list>
#include <memory>
#include <mutex>

#include "base/thread_pool.hpp"
#include "graph/module.hpp"
#include "pumice/model.hpp"
#include "runtime/recording.hpp"

namespace pumice::runtime {

/// Safe to run from several threads. The compiler must outlive it.
class Executable {
 public:
  /// The graph must have no dead nodes.
  Executable(Compiler& compiler, const Graph& graph, Precision precision);

  /// Builds and records ahead of a first call with these sizes.
  void prepare(std::span<const int64_t> symbols);
  std::vector<Array> run(const Call& call);

  /// Fills in the figures that describe the last recording, and adds to the count of recordings.
  void add_stats(ModelStats& stats) const;
  /// The plan, and what each launch of the last recording takes.
  std::string dump();

 private:
  /// Takes a recording out of the pool, or makes one.
  std::unique_ptr<Recording> acquire(std::span<const int64_t> symbols, Destination destination);
  void release(std::unique_ptr<Recording> recording);

  Compiler& compiler_;
  plan::Plan plan_;
  std::vector<hal::BufferRange> weights_;
  ThreadPool copiers_;

  mutable std::mutex mutex_;
  std::list<std::unique_ptr<Recording>> pool_;  // the most recently used first
  uint64_t recordings_made_ = 0;
};

}  // namespace pumice::runtime
