// What it takes to let a result share a tensor with the value that it follows.
#include "plan/in_place.hpp"

#include <algorithm>

namespace pumice::plan {

void replace_tensors(Step& step, const std::map<TensorId, TensorId>& replacements) {
  const auto replace_id = [&](TensorId& tensor) {
    if (const auto found = replacements.find(tensor); found != replacements.end()) tensor = found->second;
  };
  const auto replace = [&](Access& access) { replace_id(access.tensor); };
  if (step.anchor) {
    std::ranges::for_each(step.anchor->operands, replace);
    std::ranges::for_each(step.anchor->lookups, replace, &OperandLookup::indices);
  }
  if (step.standalone) {
    std::ranges::for_each(step.standalone->operands, replace);
    replace(step.standalone->result);
    if (step.standalone->spare) replace_id(*step.standalone->spare);
  }
  for (Instruction& instruction : step.body) {
    if (auto* load = std::get_if<body::Load>(&instruction.kind)) replace(load->from);
    if (auto* lookup = std::get_if<body::Lookup>(&instruction.kind)) replace(lookup->from);
  }
  for (Store& store : step.stores) replace(store.to);
  if (step.predicate) replace_id(*step.predicate);
  for (Step& inlined : step.inlined) replace_tensors(inlined, replacements);
}

bool is_map(const Step& step) {
  return !step.anchor && !step.standalone && step.inlined.empty() && !step.has_reductions();
}

std::optional<TensorId> copied_tensor(const Step& step) {
  if (!is_map(step) || step.body.size() != 1 || step.stores.size() != 1 || step.stores[0].index) return std::nullopt;
  const auto* load = step.body[0].as<body::Load>();
  return load && load->from.layout == step.stores[0].to.layout ? std::optional(load->from.tensor) : std::nullopt;
}

std::vector<const Access*> loads_behind(const Step& step, InstructionId value) {
  std::vector<const Access*> loads;
  std::vector<bool> is_seen(step.body.size());
  std::vector<InstructionId> queue{value};
  for (size_t next = 0; next < queue.size(); ++next) {
    const Instruction& instruction = step.body[queue[next]];
    if (const auto* load = instruction.as<body::Load>()) loads.push_back(&load->from);
    for (const InstructionId operand : instruction.operands()) {
      if (!is_seen[operand]) queue.push_back(operand);
      is_seen[operand] = true;
    }
  }
  return loads;
}

bool replaces_elements(const Step& step, TensorId input, TensorId output) {
  const auto is_to_output = [&](const Store& store) { return store.to.tensor == output; };
  const auto reads_input = [&](const Instruction& instruction) {
    const auto* load = instruction.as<body::Load>();
    const auto* lookup = instruction.as<body::Lookup>();
    return (load && load->from.tensor == input) || (lookup && lookup->from.tensor == input);
  };
  if (step.standalone || !step.inlined.empty() || step.has_reductions()) return false;
  if (step.anchor && std::ranges::count(step.anchor->operands, input, &Access::tensor) > 0) return false;
  if (step.anchor && !step.anchor->lookups.empty()) return false;
  if (std::ranges::count_if(step.stores, is_to_output) != 1 || std::ranges::count_if(step.body, reads_input) != 1)
    return false;
  const Store& store = *std::ranges::find_if(step.stores, is_to_output);
  const auto repeats = [](const AxisLayout& axis) { return std::ranges::count(axis, Size(0), &Digit::stride) > 0; };
  const auto is_same_place = [&](const Access* load) { return *load == Access{input, store.to.layout}; };
  return !store.index && !store.once_per_row && std::ranges::none_of(store.to.layout.axes, repeats) &&
         std::ranges::any_of(loads_behind(step, store.value), is_same_place);
}

Step copy_step(const Plan& plan, const std::string& name, TensorId from, TensorId to) {
  const Tensor& source = plan.tensors[from];
  const Layout layout = Layout::dense({1, source.elements});
  return {name, 1, source.elements, std::nullopt, {{body::Load{{from, layout}}, source.dtype}}, {{0, {to, layout}}}};
}

}  // namespace pumice::plan
