// The one matrix-product kernel, which matmul and convolution give their operands to.
#pragma once

#include "gpu/kernels/tile_product.hpp"

namespace pumice::gpu {

struct GemmProblem {
  Size batch;
  Size rows;
  Size columns;
  Size depth;
  /// Its batch is its groups, whose results lie side by side in the step's space, and not one below another.
  bool is_convolution = false;

  using Operand = std::function<MatrixSource(Context& context, Expr batch, bool cooperative)>;
  Operand left;
  Operand right;
};

plan::Kernel generate_gemm(const Job& job, const GemmProblem& problem);

}  // namespace pumice::gpu
