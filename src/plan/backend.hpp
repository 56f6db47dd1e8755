// What planning asks of a back end: layouts for weights, then kernels for steps.
#pragma once

#include <limits>
#include <span>
#include <vector>

#include "hal/hal.hpp"
#include "plan/plan.hpp"

namespace pumice::plan {

/// The range of each symbol that one recording serves. Buffers and grids are sized for its top.
using Capacity = std::span<const Interval>;

/// In a launch's bindings, the kernel's own scratch memory.
inline constexpr TensorId kScratch = std::numeric_limits<TensorId>::max();

struct Launch {
  hal::ProgramSource program;  ///< Equal GPU programs are built once.
  std::vector<TensorId> bindings;
  hal::Grid groups = {1, 1, 1};
};

/// The launches that carry out a step, one after the other. A step with nothing to do has none.
struct Kernel {
  std::vector<Launch> launches;
  uint64_t scratch_bytes = 0;
};

/// Every tensor's binding starts on a 64-byte boundary, and is a whole number of 64 bytes long.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Called once for a plan, to point steps at new weight tensors that are packed as their kernels want them.
  /// Weights that no step reads afterwards are not uploaded.
  virtual void pack_weights(Plan& plan) const = 0;

  /// A kernel that is right for all sizes within `capacity`, which it reads from Plan::kSymbols as it runs. The plan
  /// outlives the kernel. A `plain` one is asked for when the device rejected the first, and avoids fast paths.
  virtual Kernel compile(const Plan& plan, const Step& step, Capacity capacity, bool plain) const = 0;
};

}  // namespace pumice::plan
