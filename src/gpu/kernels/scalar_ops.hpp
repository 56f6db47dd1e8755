// The graph's scalar operations in the kernel language.
#pragma once

#include <array>
#include <span>

#include "gpu/lang/kernel.hpp"
#include "graph/scalar_op.hpp"

namespace pumice::gpu {

/// `op` on operands of type `from`, giving a `to`. Throws UnsupportedError for the functions that GPUs lack in f64.
Expr apply(ScalarOp op, std::span<const Expr> operands, DType from, DType to);

inline Expr combine(ScalarOp op, Expr a, Expr b, DType dtype) { return apply(op, std::array{a, b}, dtype, dtype); }

/// The same as a step of a reduction, in which a sum may be regrouped.
inline Expr accumulate(ScalarOp op, Expr a, Expr b, DType dtype) {
  const bool is_float_sum = op == ScalarOp::kAdd && pumice::is_float(dtype);
  return is_float_sum ? relaxed_add(a, b) : combine(op, a, b, dtype);
}

}  // namespace pumice::gpu
