// Polynomials that stand for functions.
#pragma once

#include <functional>
#include <span>

#include "graph/operators.hpp"

namespace pumice {

/// The coefficients start with the constant one.
Value polynomial(Value x, std::span<const double> coefficients);

/// The sum of coefficient(k) x^k, with as many terms as matter in the type of `x` while its magnitude is below `limit`.
Value power_series(Value x, double limit, const std::function<double(int)>& coefficient);

/// A smooth function of `x` from 0 to 1, as its Chebyshev series. The coefficients are computed now, from the host's
/// values of the function, and are cut off at the precision of the type of `x`.
Value chebyshev_series(Value x, const std::function<long double(long double)>& function);

}  // namespace pumice
