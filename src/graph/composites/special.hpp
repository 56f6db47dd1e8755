// Special functions, for f32 and f64.
#pragma once

#include "graph/operators.hpp"

namespace pumice {

/// 1 - erf(x), with a small relative error even where it is tiny.
Value erfc(Value x);
/// exp(x^2) erfc(x)
Value scaled_erfc(Value x);
Value inverse_erf(Value x);
/// The logarithm and the inverse of the normal distribution function, both accurate in its tails.
Value log_normal_cdf(Value x);
Value inverse_normal_cdf(Value probability);

/// log |gamma(x)|
Value log_gamma(Value x);
Value digamma(Value x);
/// The sum of (offset + k) ^ -x over k = 0, 1, 2, ... It is infinite where the offset is 0 or a negative whole number.
Value hurwitz_zeta(Value x, Value offset);
/// The derivative of `digamma` of this order, a whole number.
Value polygamma(Value order, Value x);

/// The two regularised incomplete gamma functions, which add up to 1.
struct IncompleteGamma {
  Value lower;
  Value upper;
};
IncompleteGamma incomplete_gamma(Value a, Value x);

}  // namespace pumice
