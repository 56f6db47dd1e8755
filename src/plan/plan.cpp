// A plan: a function as fused steps over flat tensors.
#include "plan/plan.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/visit.hpp"

namespace pumice::plan {
namespace {

void add_once(std::vector<TensorId>& tensors, TensorId tensor) {
  if (std::ranges::find(tensors, tensor) == tensors.end()) tensors.push_back(tensor);
}

}  // namespace

Origin Origin::of(const Literal& source, std::string_view packing) {
  const std::span<const std::byte> bytes = source.bytes();
  return {source.owner(), fmt::format("{} {} {} {}", fmt::ptr(bytes.data()), bytes.size(), source.dtype(), packing)};
}

const OperandLookup* Anchor::lookup_of(size_t operand) const {
  const auto lookup = std::ranges::find(lookups, operand, &OperandLookup::operand);
  return lookup == lookups.end() ? nullptr : &*lookup;
}

std::vector<InstructionId> Instruction::operands() const {
  using Ids = std::vector<InstructionId>;
  return match(
      kind, [](const body::Lookup& lookup) { return Ids{lookup.index}; },
      [](const body::Apply& apply) { return apply.operands; },
      [](const body::Reduce& reduce) { return Ids{reduce.operand}; }, [](const auto&) { return Ids{}; });
}

bool Step::has_reductions() const {
  return std::ranges::any_of(body, [](const Instruction& instruction) { return instruction.as<body::Reduce>(); });
}

std::vector<bool> Step::row_uniform() const {
  std::vector<bool> uniform;
  uniform.reserve(body.size());
  for (const Instruction& instruction : body) {
    uniform.push_back(match(
        instruction.kind,  //
        [](const body::Immediate&) { return true; },
        [](const body::Position& position) { return position.layout.is_uniform(1); },
        [](const body::Load& load) { return load.from.layout.is_uniform(1); },
        [&](const body::Lookup& lookup) { return lookup.from.layout.is_uniform(1) && uniform[lookup.index]; },
        [](const body::Anchored&) { return false; },
        [&](const body::Apply& apply) {
          return std::ranges::all_of(apply.operands, [&](InstructionId operand) -> bool { return uniform[operand]; });
        },
        [](const body::Reduce&) { return true; }));
  }
  return uniform;
}

std::vector<TensorId> Step::reads() const {
  std::vector<TensorId> tensors;
  if (standalone) {
    for (const Access& operand : standalone->operands) add_once(tensors, operand.tensor);
  }
  if (anchor) {
    for (const Access& operand : anchor->operands) add_once(tensors, operand.tensor);
    for (const OperandLookup& lookup : anchor->lookups) add_once(tensors, lookup.indices.tensor);
  }
  for (const Instruction& instruction : body) {
    if (const auto* load = instruction.as<body::Load>()) add_once(tensors, load->from.tensor);
    if (const auto* lookup = instruction.as<body::Lookup>()) add_once(tensors, lookup->from.tensor);
  }
  if (predicate) add_once(tensors, *predicate);
  for (const Step& step : inlined) {
    for (const TensorId tensor : step.reads()) add_once(tensors, tensor);
  }
  for (const Step& step : inlined) {
    for (const Store& store : step.stores) std::erase(tensors, store.to.tensor);
  }
  return tensors;
}

std::vector<TensorId> Step::writes() const {
  std::vector<TensorId> tensors;
  if (standalone) tensors.push_back(standalone->result.tensor);
  if (standalone && standalone->spare) tensors.push_back(*standalone->spare);
  for (const Store& store : stores) {
    add_once(tensors, store.to.tensor);
    if (store.index) add_once(tensors, store.index->fault);
  }
  for (const Instruction& instruction : body) {
    if (const auto* lookup = instruction.as<body::Lookup>(); lookup && lookup->fault) add_once(tensors, *lookup->fault);
  }
  return tensors;
}

TensorId Plan::add(Tensor tensor) {
  tensors.push_back(std::move(tensor));
  return static_cast<TensorId>(tensors.size() - 1);
}

Access Plan::add_dense(const TensorType& type, Tensor::Role role) {
  return {add({.role = role, .dtype = type.dtype, .elements = element_count(type.shape)}), Layout::dense(type.shape)};
}

TensorId Plan::add_fault(std::string message) {
  const TensorId signal = add({.role = Tensor::Role::kSignal, .dtype = DType::kI32, .elements = 1});
  faults.push_back({signal, std::move(message)});
  return signal;
}

}  // namespace pumice::plan
