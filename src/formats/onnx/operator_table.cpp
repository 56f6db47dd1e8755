// The table of the ONNX operators that Pumice imports.
#include "formats/onnx/operator_table.hpp"

#include <unordered_map>

#include "base/check.hpp"

namespace pumice::onnx {

Items Operator::lower(const Call& call) const {
  require<ModelError>(call.items().size() <= max_inputs_, "there are {} inputs, but the most is {}",
                      call.items().size(), max_inputs_);
  return lower_to_one_ ? Items{lower_to_one_(call)} : lower_to_many_(call);
}

std::vector<OperatorSection> operator_table() {
  return {elementwise_operators(),  shape_operators(),         indexing_operators(),
          reduction_operators(),    normalization_operators(), window_operators(),
          scatter_operators(),      resampling_operators(),    attention_operators(),
          quantization_operators(), integer_operators(),       signal_operators(),
          recurrent_operators(),    control_flow_operators(),  sequence_operators(),
          selection_operators(),    random_operators(),        linear_attention_operators(),
          expert_operators(),       packing_operators(),       optimizer_operators(),
          fused_operators(),        experimental_operators(),  tree_ensemble_operators(),
          linear_model_operators(), preprocessing_operators()};
}

const Operator* find_operator(std::string_view name) {
  // Never destroyed, so that a thread may still be importing while the process exits.
  static const auto* const by_name = [] {
    auto* operators = new std::unordered_map<std::string_view, const Operator*>;
    for (const OperatorSection& section : operator_table()) {
      for (const Operator& entry : section.operators) operators->emplace(entry.name(), &entry);
    }
    return operators;
  }();
  const auto found = by_name->find(name);
  return found == by_name->end() ? nullptr : found->second;
}

Value lower_as(std::string_view name, const Call& call, Items inputs) {
  return tensor_of(find_operator(name)->lower(call.with_inputs(std::move(inputs)))[0], "the result");
}

}  // namespace pumice::onnx
