// Contractions and convolutions of any two tensors. A complex one is four of these, on the parts of its operands.
#pragma once

#include "formats/stablehlo/operation_call.hpp"

namespace pumice::stablehlo {

Value dot(const OperationCall& call, Value a, Value b);
Value ragged_dot(const OperationCall& call, Value a, Value b);
Value convolve(const OperationCall& call, Value x, Value filter);

}  // namespace pumice::stablehlo
