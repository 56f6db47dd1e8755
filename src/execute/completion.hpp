// The end of one call, and what went wrong in it.
#pragma once

#include <exception>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "execute/pooled_device.hpp"

namespace pumice::execute {

/// A word that a kernel sets to report bad data, and what it means.
struct FaultSignal {
  uint64_t offset = 0;  ///< Among the call's signals.
  std::string message;
};

/// Shared by the arrays that a call returns.
class Completion {
 public:
  /// A call fails if one that made its inputs, `upstream`, did.
  Completion(std::shared_ptr<hal::Fence> fence, Lease signals, std::shared_ptr<const std::vector<FaultSignal>> faults,
             std::vector<std::shared_ptr<Completion>> upstream)
      : fence_(std::move(fence)),
        signals_(std::move(signals)),
        faults_(std::move(faults)),
        upstream_(std::move(upstream)) {}
  /// The end of a copy of what `source` makes, if any call does.
  Completion(std::shared_ptr<hal::Fence> fence, const std::shared_ptr<Completion>& source);

  bool is_done();
  /// Waits and takes note of any failure, and then lets go of the signals and of the earlier calls.
  std::exception_ptr settle();
  /// Waits, and throws the failure if there was one.
  PUMICE_API void wait();

 private:
  std::mutex mutex_;
  std::shared_ptr<hal::Fence> fence_;
  Lease signals_;
  std::shared_ptr<const std::vector<FaultSignal>> faults_;
  std::vector<std::shared_ptr<Completion>> upstream_;
  std::exception_ptr failure_;
  const bool is_copy_ = false;
  const std::shared_ptr<Completion> origin_;  // the call that made what a copy holds
};

}  // namespace pumice::execute
