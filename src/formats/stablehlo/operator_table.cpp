// The operators that can be lowered.
#include "formats/stablehlo/operator_table.hpp"

#include <algorithm>

#include "base/check.hpp"

namespace pumice::stablehlo {
namespace {

const Operator* find_in(std::span<const Operator> operators, std::string_view name) {
  const auto found = std::ranges::find(operators, name, &Operator::name);
  return found == operators.end() ? nullptr : &*found;
}

// CHLO has a form of most binary operators that broadcasts, and LAPACK has each routine for four types.
std::string plain_name(std::string_view name) {
  if (constexpr std::string_view kLapack = "@lapack_"; name.starts_with(kLapack))
    return std::string(name).erase(kLapack.size(), 1);
  for (const std::string_view prefix : {"stablehlo.", "chlo.broadcast_"}) {
    if (name.starts_with(prefix)) return std::string(name.substr(prefix.size()));
  }
  return std::string(name);
}

// In a region that is applied to whole tensors: whether each operand that is declared a scalar really is one.
bool has_declared_shapes(const OperationCall& call) {
  for (size_t index = 0; index < call.operand_count(); ++index) {
    const bool is_scalar =
        call.operand_type(index).kind != Type::Kind::kTuple && call.operand_type(index).shape.empty();
    if (is_scalar && call.on_part(0)[index].rank() + call.on_part(1)[index].rank() > 0) return false;
  }
  return true;
}

void require_one_shape(const OperationCall& call) {
  const Values parts = call.parts();
  for (const Value part : parts) {
    require<ModelError>(assume_shape(part, parts[0].shape()), "the operands {} and {} must have one shape",
                        parts[0].type(), part.type());
  }
}

}  // namespace

const Operator* find_operator(std::string_view name) {
  const std::string plain = plain_name(name);
  for (const auto& group : {elementwise_operators, shape_operators, size_operators, contraction_operators,
                            reduction_operators, indexing_operators, control_flow_operators, jax_runtime_operators,
                            ordering_operators, random_operators, linear_algebra_operators, complex_operators}) {
    if (const Operator* found = find_in(group(), plain)) return found;
  }
  // Where StableHLO has no such operator, the plain form is CHLO's own.
  return name.starts_with("chlo.broadcast_") ? find_in(elementwise_operators(), "chlo." + plain) : nullptr;
}

std::string operator_name(const Operation& operation) {
  const Attribute* target = operation.attributes.find("call_target_name");
  return target && operation.name == "stablehlo.custom_call" ? '@' + target->word : operation.name;
}

Values lower_operation(const OperationCall& call) {
  const Operation& operation = call.operation();
  const Operator* entry = find_operator(operator_name(operation));
  if (!entry) fail<UnsupportedError>("the operator is not supported");
  const auto is_complex = [&](ValueNumber number) { return call.scope().type_of(number).is_complex(); };
  const bool gives_complex = std::ranges::any_of(operation.results, is_complex);
  if (const Operator* own = gives_complex || std::ranges::any_of(operation.operands, is_complex)
                                ? find_in(complex_operators(), entry->name)
                                : nullptr) {
    entry = own;
  }

  const bool is_elementwise = (entry->traits & Operator::kElementwise) != 0;
  if (call.scope().is_mapped()) {
    const bool keeps_scalar = entry->name == "reshape" || entry->name == "broadcast_in_dim";
    if (keeps_scalar && call.operand_type(0).shape.empty() && call.result_type().shape.empty()) return call.parts();
    require<UnsupportedError>(is_elementwise || has_declared_shapes(call),
                              "a region that combines elements may only do so elementwise");
  } else if (is_elementwise && (entry->traits & Operator::kAnyShapes) == 0 &&
             !operation.name.starts_with("chlo.broadcast_")) {
    require_one_shape(call);
  }

  if (!gives_complex || (entry->traits & Operator::kEachPart) == 0) return entry->lower(call).parts;
  Values parts = entry->lower(call.on_part(0)).parts;
  std::ranges::copy(entry->lower(call.on_part(1)).parts, std::back_inserter(parts));
  return parts;
}

}  // namespace pumice::stablehlo
