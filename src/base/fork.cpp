// What a forked child may trust.
#include "base/fork.hpp"

#include "base/check.hpp"
#include "base/system.hpp"

namespace pumice {

uint32_t fork_depth() {
  static std::atomic<uint32_t> depth = 0;
  [[maybe_unused]] static const bool registered = (os::at_fork(nullptr, nullptr, [] { ++depth; }), true);
  return depth.load(std::memory_order_relaxed) + (os::were_other_threads_killed() ? 1 : 0);
}

ForkCheck::Use::Use(ForkCheck& check) : check_(check) {
  const uint64_t depth = fork_depth();
  uint64_t state = check.state_;
  do {
    require<Error>(state >> 32 == depth || (state & UINT32_MAX) == 0,
                   "the model was in use when this process {}, and must be loaded again here",
                   os::kSystem == os::System::kWindows ? "began to exit" : "was forked");
  } while (!check.state_.compare_exchange_weak(state, depth << 32 | ((state & UINT32_MAX) + 1)));
}

}  // namespace pumice
