// Special functions, for f32 and f64.
#pragma once

#include "graph/operators.hpp"

namespace pumice {

/// 1 - erf(x), with a small relative error even where it is tiny.
Value erfc(Value x);
Value inverse_erf(Value x);
/// log |gamma(x)|
Value log_gamma(Value x);
Value digamma(Value x);
/// The sum of (offset + k) ^ -x over k = 0, 1, 2, ...
Value hurwitz_zeta(Value x, Value offset);
/// The derivative of `digamma` of this order, a whole number.
Value polygamma(Value order, Value x);

}  // namespace pumice
