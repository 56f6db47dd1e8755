// Functions of the bits of a number.
#pragma once

#include "graph/operators.hpp"

namespace pumice {

/// The integer type that is as wide as `dtype`.
DType integer_of_width(DType dtype, bool is_signed);

inline Value shifted_right(Value x, int count) { return binary(ScalarOp::kShiftRight, x, count); }
Value count_ones(Value x);
Value count_leading_zeros(Value x);
/// The upper half of the product of two integers.
Value multiply_high(Value a, Value b);

/// Whether a float's sign bit is set, as that of -0 is.
Value sign_bit(Value x);
inline Value copy_sign(Value magnitude, Value sign) { return select(sign_bit(sign), -abs(magnitude), abs(magnitude)); }
/// Signed integers in IEEE 754's total order of the floats `x`: -NaN, -infinity, -0, 0, infinity, NaN.
Value in_total_order(Value x);
/// The float beside `x`, on the side of `target`.
Value next_after(Value x, Value target);
/// Rounds f32 or f64 to the nearest number of a narrower format, with ties to even. That has no subnormal numbers.
Value round_to_format(Value x, int64_t exponent_bits, int64_t fraction_bits);

}  // namespace pumice
