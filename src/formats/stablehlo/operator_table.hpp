// The operators that can be lowered.
#pragma once

#include "formats/stablehlo/operation_call.hpp"

namespace pumice::stablehlo {

/// What a lowering gives: the parts of all the results.
struct Results {
  // NOLINTBEGIN(google-explicit-constructor)
  Results(Values values) : parts(std::move(values)) {}
  Results(Value value) : parts{value} {}
  Results(const Complex& value) : parts{value.real, value.imaginary} {}
  // NOLINTEND(google-explicit-constructor)
  Values parts;
};

using Lowering = Results (*)(const OperationCall&);

struct Operator {
  enum Trait : uint8_t {
    /// With a complex result, it is lowered once for each part: it only moves, adds or chooses elements.
    kEachPart = 1,
    /// It also works on whole tensors, so it may stand in a region that is written for scalars.
    kElementwise = 2,
    /// Its operands need not have one shape, although it is elementwise.
    kAnyShapes = 4,
  };

  /// Without "stablehlo.". A custom call is named by its target, after an "@".
  std::string_view name;
  Lowering lower;
  int traits = 0;
};

// Each file of operators/ has one of these.
std::span<const Operator> complex_operators();  ///< They take precedence where an operand or the result is complex.
std::span<const Operator> contraction_operators();
std::span<const Operator> control_flow_operators();
std::span<const Operator> elementwise_operators();
std::span<const Operator> indexing_operators();
std::span<const Operator> jax_runtime_operators();
std::span<const Operator> linear_algebra_operators();
std::span<const Operator> ordering_operators();
std::span<const Operator> random_operators();
std::span<const Operator> reduction_operators();
std::span<const Operator> shape_operators();
std::span<const Operator> size_operators();

/// Null if there is none.
const Operator* find_operator(std::string_view name);
/// The name that an operation is looked up by.
std::string operator_name(const Operation& operation);
Values lower_operation(const OperationCall& call);

}  // namespace pumice::stablehlo
