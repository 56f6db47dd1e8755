// Finds the loop for a scalar operation on any type: a vector one if there is one, and otherwise a plain one.
#pragma once

#include "cpu/simd/simd.hpp"

namespace pumice::cpu {

/// `dtype` is that of the operands, and is not a 16-bit float. kCast is a conversion instead.
Loop find_loop(const Simd& simd, ScalarOp op, DType dtype);
Loop find_reduction(const Simd& simd, ScalarOp op, DType dtype, Direction direction);

/// Null where a 16-bit float has to go by way of f32.
Loop find_conversion(const Simd& simd, DType from, DType to);

}  // namespace pumice::cpu
