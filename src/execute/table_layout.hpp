// Which slot of the binding table stands for which of a plan's memory.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "compile/kernel_set.hpp"
#include "execute/completion.hpp"

namespace pumice::execute {

/// Commands name only the weights directly. The first slots are the arenas, and the next holds all signals. Then each
/// input, output and state has two: one for where kernels find it, and one for its copy in mapped memory, which is
/// empty unless the tensor is staged.
struct TableLayout {
  /// `weights` are by tensor.
  TableLayout(const compile::KernelSet& kernels, std::vector<hal::BufferRange> weights, const Target& target);

  uint32_t slot_of(plan::TensorId tensor) const { return *tensors[tensor].slot; }
  uint32_t staging_slot_of(plan::TensorId tensor) const { return slot_of(tensor) + 1; }
  static hal::BufferRange range_of(const plan::ArenaRange& range) {
    return {.offset = range.offset, .size = range.size, .slot = range.arena};
  }

  std::vector<hal::BufferRange> tensors;  ///< By tensor, as commands name it.
  uint32_t slot_count = 0;
  uint32_t signal_slot = 0;
  uint64_t signal_bytes = 0;
  std::shared_ptr<const std::vector<FaultSignal>> faults;
  /// The symbols, the inputs and the seed, without the donated inputs that become outputs.
  std::vector<plan::TensorId> uploads;
  /// Each donated input that becomes an output, and that output, by their positions.
  std::vector<std::pair<size_t, size_t>> in_place;
  /// Outputs that the host will read, but that are quicker to make on the device and copy. They are in order.
  std::vector<plan::TensorId> staged_outputs;
};

}  // namespace pumice::execute
