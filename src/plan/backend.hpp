// What planning asks of a back end: layouts for weights, then kernels for steps.
#pragma once

#include <algorithm>
#include <any>
#include <bit>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "base/integers.hpp"
#include "base/program_source.hpp"
#include "base/target.hpp"
#include "plan/plan.hpp"

namespace pumice::plan {

/// The range of each symbol that one recording serves. Buffers and grids are sized for its top.
using Capacity = std::span<const Interval>;

/// In a launch's bindings, the kernel's own scratch memory.
inline constexpr TensorId kScratch = std::numeric_limits<TensorId>::max();

struct Launch {
  ProgramSource program;  ///< Equal GPU programs are built once.
  std::vector<TensorId> bindings;
  Grid workgroups = {1, 1, 1};
  std::any draft = {};  ///< The back end's own form of the program, until it has printed that.
};

/// The launches that carry out a step, one after the other. A step with nothing to do has none.
struct Kernel {
  std::vector<Launch> launches;
  uint64_t scratch_bytes = 0;
  int choices = 1;  ///< How many configurations the back end has for the step. This kernel is one of them.
};

/// Which of a step's kernels is wanted.
struct Variant {
  bool plain = false;  ///< It avoids fast paths, for a device that rejected them.
  int choice = 0;      ///< Among Kernel::choices, which are ranked: 0 is the heuristics' best guess.
  /// In a workgroup, for a driver that allows some kernels fewer than it does others.
  int max_threads = std::numeric_limits<int>::max();
};

/// Every binding starts on a multiple of this, and is a whole, non-zero number of these long.
inline constexpr uint64_t kBindingUnit = 64;

/// The bytes that are set aside for a tensor.
inline uint64_t reserved_bytes(const Tensor& tensor, Capacity capacity) {
  const int64_t elements = std::clamp<int64_t>(tensor.elements.bounds(capacity).high, 1, kMaxElements);
  return round_up(elements * size_of(tensor.dtype), kBindingUnit);
}

/// A tensor that is longer than the device can bind is cut into pages of this size, and takes one binding for each.
inline uint64_t page_bytes(const Target& target) { return std::bit_floor(target.max_binding_bytes); }

class Backend {
 public:
  virtual ~Backend() = default;

  /// Called once for a plan, to point steps at new weight tensors that are packed as their kernels want them.
  /// Weights that no step reads afterwards are not uploaded.
  virtual void pack_weights(Plan& plan) const = 0;

  /// The plan with some steps merged, over the same tensors, if that is better for sizes within `capacity`.
  virtual std::optional<Plan> refine(const Plan& /*plan*/, Capacity /*capacity*/) const { return std::nullopt; }

  /// A kernel that is right for all sizes within `capacity`, which it reads from Plan::kSymbols as it runs. The plan
  /// and the step outlive the kernel.
  virtual Kernel compile(const Plan& plan, const Step& step, Capacity capacity, Variant variant) const = 0;
};

}  // namespace pumice::plan
