// What a forked child may trust. It inherits locks, but not the threads that held them.
#pragma once

#include <atomic>
#include <cstdint>

namespace pumice {

/// How many forks lie between this process and the one that first asked. The end of a Windows process counts as one,
/// since it too leaves locks without their threads.
uint32_t fork_depth();

/// Counts the calls that are using an object, so that a child can tell whether one was cut off by the fork.
class ForkCheck {
 public:
  class Use {
   public:
    /// Throws Error if the object was in use at a fork, since waiting for its locks might never end.
    explicit Use(ForkCheck& check);
    ~Use() { --check_.state_; }
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;

   private:
    ForkCheck& check_;
  };

 private:
  std::atomic<uint64_t> state_ = 0;  // the fork depth of the calls in the upper half, and their number in the lower
};

}  // namespace pumice
