// What other operators share with the elementwise ones.
#pragma once

#include "formats/stablehlo/call.hpp"

namespace pumice::stablehlo {

/// As `binary`, but sums, products and extremes take booleans too.
Value combine(ScalarOp op, Value a, Value b);

}  // namespace pumice::stablehlo
