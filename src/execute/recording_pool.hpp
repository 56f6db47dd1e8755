// The recordings of one plan that are kept for later calls.
#pragma once

#include <functional>
#include <list>
#include <mutex>

#include "execute/recording.hpp"
#include "pumice/model.hpp"

namespace pumice::execute {

/// Safe to use from several threads.
class RecordingPool {
 public:
  using Record = std::function<std::unique_ptr<Recording>()>;

  /// Runs the call on a recording of `kernels`, which `record` makes if none is free.
  std::vector<Array> run(const compile::KernelSet& kernels, const Call& call, const Record& record);
  void prepare(const compile::KernelSet& kernels, const Record& record);

  /// Calls `visit` on the recording that was used last, if there is one.
  void with_latest(const std::function<void(const Recording&)>& visit) const;

 private:
  std::unique_ptr<Recording> acquire(const compile::KernelSet& kernels, Destination destination, const Record& record);
  void release(std::unique_ptr<Recording> recording);

  mutable std::mutex mutex_;
  std::list<std::unique_ptr<Recording>> recordings_;  // the most recently used first
};

}  // namespace pumice::execute
