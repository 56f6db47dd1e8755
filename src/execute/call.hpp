// What one run of a compiled graph is given.
#pragma once

#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "execute/completion.hpp"
#include "pumice/array.hpp"

namespace pumice::execute {

class Profiler;

using InputValue = std::variant<HostView, Array>;

/// Where a call leaves its results.
enum class Destination : uint8_t {
  kHost,  ///< The call waits for them.
  kDevice,
  /// On the device too, for a step of a loop. A call that has begun to overwrite donated inputs cannot be cancelled,
  /// and the pool keeps the results' memory for the next step.
  kUpdate,
  /// In mapped memory from the pool, which the host reads with no copy on the device. They all share one lease, so this
  /// is for a caller that will soon read and drop them.
  kMapped,
};

constexpr bool is_on_device(Destination destination) {
  return destination == Destination::kDevice || destination == Destination::kUpdate;
}

/// The memory of a model's state, which a call updates in place as it does a donated array's.
struct DonatedState {
  std::vector<const hal::BufferRange*> memory;  ///< For each of the plan's states.
  std::shared_ptr<Completion> last_call;        ///< The last that was not waited for. A call replaces it.
  bool is_touched = false;                      ///< Set once the call may have changed the memory.
};

struct Call {
  std::span<const InputValue* const> inputs;  ///< Checked, and any array is on the model's device.
  std::span<const int64_t> symbols;
  Destination destination = Destination::kHost;
  /// Those of `inputs` that the caller gives up, all arrays, in the order of their addresses.
  std::span<const InputValue* const> donated = {};
  DonatedState* state = nullptr;
  uint64_t serial = 0;  ///< Counts the model's runs, for random numbers.
  /// If set, launches run one at a time, and it gets their times.
  Profiler* profiler = nullptr;
};

}  // namespace pumice::execute
