// Products, for any two tensors in place of the call's operands, which is how complex ones are made of real ones.
#pragma once

#include "formats/stablehlo/call.hpp"

namespace pumice::stablehlo {

Value dot(const Call& call, Value a, Value b);
Value convolve(const Call& call, Value x, Value filter);

}  // namespace pumice::stablehlo
