// Bessel functions of order 0 and 1, and Airy's function, for f32 and f64.
#pragma once

#include "graph/operators.hpp"

namespace pumice {

Value bessel_j(Value x, int order);
Value bessel_y(Value x, int order);
/// The modified functions. Scaled, they are exp(-|x|) I(x) and exp(x) K(x).
Value bessel_i(Value x, int order, bool is_scaled);
Value bessel_k(Value x, int order, bool is_scaled);

Value airy_ai(Value x);

}  // namespace pumice
