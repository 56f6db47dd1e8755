// What other operators share with the elementwise ones.
#pragma once

#include "formats/stablehlo/operation_call.hpp"

namespace pumice::stablehlo {

/// As `binary`, but sums, products and extremes take booleans too.
Value combine(ScalarOp op, Value a, Value b);
/// kDiv or kRem. As in XLA, an integer x / 0 has all bits set, and x % 0 is x.
Value divide(ScalarOp op, Value a, Value b);
/// The two operands, with their axes where a broadcasting form of CHLO places them.
std::pair<Value, Value> pair_of(const OperationCall& call);
/// What `bitcast_convert` makes of `x`.
Value reinterpret(const OperationCall& call, Value x);

}  // namespace pumice::stablehlo
