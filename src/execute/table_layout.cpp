// Which slot of the binding table stands for which of a plan's memory.
#include "execute/table_layout.hpp"

#include <algorithm>
#include <utility>

#include "plan/scattered_outputs.hpp"

namespace pumice::execute {

TableLayout::TableLayout(const compile::KernelSet& kernels, std::vector<hal::BufferRange> weights, const Target& target)
    : tensors(std::move(weights)),
      slot_count(static_cast<uint32_t>(kernels.schedule.arenas.size() + 1)),
      signal_slot(slot_count - 1) {
  using enum plan::Tensor::Role;
  const plan::Plan& plan = kernels.plan;
  tensors.resize(plan.tensors.size());
  for (plan::TensorId id = 0; id < plan.tensors.size(); ++id) {
    const plan::Tensor& tensor = plan.tensors[id];
    if (tensor.role == kWeight) continue;
    if (tensor.role == kTemporary) {
      tensors[id] = range_of(kernels.schedule.temporaries[id]);
      continue;
    }
    const uint64_t bytes = plan::reserved_bytes(tensor, kernels.capacity);
    if (tensor.role == kSignal) {
      tensors[id] = {.offset = signal_bytes, .size = bytes, .slot = signal_slot};
      signal_bytes += round_up(bytes, target.binding_alignment);
    } else {
      tensors[id] = {.size = bytes, .slot = std::exchange(slot_count, slot_count + 2)};
    }
    if (tensor.role == kInput) uploads.push_back(id);
  }

  for (size_t input = 0; input < plan.inputs.size(); ++input) {
    const plan::TensorId id = plan.inputs[input].tensor;
    if (plan.tensors[id].role != kState) continue;
    in_place.emplace_back(input, std::ranges::find(plan.outputs, id, &plan::Plan::Port::tensor) - plan.outputs.begin());
  }

  std::vector<FaultSignal> signals;
  for (const auto& [tensor, message] : plan.faults) signals.push_back({tensors[tensor].offset, message});
  faults = std::make_shared<const std::vector<FaultSignal>>(std::move(signals));
  if (!target.fast_readback_memory) staged_outputs = plan::scattered_outputs(plan, kernels.capacity);
}

}  // namespace pumice::execute
