// The table of the ONNX operators that Pumice imports. Each file of operators/ holds one section of it.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "formats/onnx/call.hpp"

namespace pumice::onnx {

/// The last version of the standard operator set whose meanings the table knows.
inline constexpr int kNewestOpset = 29;

inline constexpr size_t kAnyCount = SIZE_MAX;

class Operator {
 public:
  /// `limits` says, for the manual, which cases of the operator are refused.
  constexpr Operator(std::string_view name, size_t max_inputs, Value (*lowering)(const Call&),
                     std::string_view limits = {})
      : name_(name), limits_(limits), max_inputs_(max_inputs), lower_to_one_(lowering) {}
  constexpr Operator(std::string_view name, size_t max_inputs, Items (*lowering)(const Call&),
                     std::string_view limits = {})
      : name_(name), limits_(limits), max_inputs_(max_inputs), lower_to_many_(lowering) {}

  /// With its domain, unless it is a standard one.
  std::string_view name() const { return name_; }
  std::string_view limits() const { return limits_; }
  Items lower(const Call& call) const;

 private:
  std::string_view name_;
  std::string_view limits_;
  size_t max_inputs_;
  Value (*lower_to_one_)(const Call&) = nullptr;
  Items (*lower_to_many_)(const Call&) = nullptr;
};

struct OperatorSection {
  std::string_view title;
  std::span<const Operator> operators;
};

std::vector<OperatorSection> operator_table();

/// Null if there is none.
const Operator* find_operator(std::string_view name);

/// The first result of another operator of the table, with the attributes of `call` and these inputs.
Value lower_as(std::string_view name, const Call& call, Items inputs);

OperatorSection elementwise_operators();
OperatorSection shape_operators();
OperatorSection indexing_operators();
OperatorSection reduction_operators();
OperatorSection normalization_operators();
OperatorSection window_operators();
OperatorSection scatter_operators();
OperatorSection resampling_operators();
OperatorSection attention_operators();
OperatorSection quantization_operators();
OperatorSection integer_operators();
OperatorSection signal_operators();
OperatorSection recurrent_operators();
OperatorSection control_flow_operators();
OperatorSection sequence_operators();
OperatorSection selection_operators();
OperatorSection random_operators();
OperatorSection tree_ensemble_operators();
OperatorSection linear_model_operators();
OperatorSection preprocessing_operators();
OperatorSection linear_attention_operators();
OperatorSection expert_operators();
OperatorSection packing_operators();
OperatorSection optimizer_operators();
OperatorSection fused_operators();
OperatorSection experimental_operators();

}  // namespace pumice::onnx
