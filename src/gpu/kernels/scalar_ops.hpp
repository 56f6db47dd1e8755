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

}  // namespace pumice::gpu
