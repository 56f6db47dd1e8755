// Elementwise mathematics and activation functions.
#pragma once

#include "graph/operators.hpp"

namespace pumice {

/// `x` in the type that arithmetic on it is done in, so that constants and sums beside it are not rounded to 16 bits.
inline Value widen(Value x) { return cast(x, arithmetic_type(x.dtype())); }
/// The number `value`, in the element type of `x`.
inline Value scalar_like(Value x, double value) { return x.builder().scalar(x.dtype(), value); }
/// Throws ModelError unless `x` holds floats.
void require_float(Value x);

inline Value is_nan(Value x) { return ~equal(x, x); }
inline Value clamp(Value x, Operand low, Operand high) { return minimum(maximum(x, low), high); }
Value sign(Value x);
/// The remainder that has the divisor's sign, like Python's %.
Value floor_mod(Value x, Value divisor);
/// For integers. A negative exponent gives the truncated reciprocal.
Value integer_power(Value base, Value exponent);

// These are accurate near zero, and finite wherever the result is.
Value expm1(Value x);
Value log1p(Value x);
Value tan(Value x);
Value asin(Value x);
Value acos(Value x);
Value sinh(Value x);
Value cosh(Value x);
Value asinh(Value x);
Value acosh(Value x);
Value atanh(Value x);

inline Value relu(Value x) { return maximum(x, 0); }
inline Value leaky_relu(Value x, Operand slope) { return select(x < 0, x * slope, x); }
Value sigmoid(Value x);
inline Value hard_sigmoid(Value x, double slope, double offset) { return clamp(x * slope + offset, 0, 1); }
inline Value hard_swish(Value x) { return x * (clamp(x + 3, 0, 6) / 6); }
inline Value elu(Value x, double alpha) { return select(x < 0, expm1(x) * alpha, x); }
Value softplus(Value x);
inline Value mish(Value x) { return x * tanh(softplus(x)); }
Value gelu(Value x);
Value gelu_tanh(Value x);

}  // namespace pumice
