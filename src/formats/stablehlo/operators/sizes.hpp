// Arithmetic on the sizes of tensors.
#pragma once

#include <optional>

#include "formats/stablehlo/operation_call.hpp"

namespace pumice::stablehlo {

/// If the callee is JAX's floor division or remainder, and its arguments are symbolic sizes: the result as a size.
std::optional<Value> fold_size_division(const OperationCall& call, const FunctionDef& callee);

}  // namespace pumice::stablehlo
