// What other operators share with the elementwise ones.
#pragma once

#include "formats/stablehlo/operation_call.hpp"

namespace pumice::stablehlo {

/// As `binary`, but sums, products and extremes take booleans too.
Value combine(ScalarOp op, Value a, Value b);
/// kDiv or kRem. As in XLA, an integer x / 0 has all bits set, and x % 0 is x.
Value divide(ScalarOp op, Value a, Value b);

}  // namespace pumice::stablehlo
