// The one matrix-product kernel, which matmul and convolution give their operands to.
#pragma once

#include <string_view>

#include "gpu/kernels/tile_product.hpp"

namespace pumice::gpu {

struct GemmProblem {
  std::string_view name;
  Size batch;
  Size rows;
  Size columns;
  Size depth;
  /// In the step's space the batch's results lie side by side, as a convolution's groups do, and not one below another.
  bool batch_is_across = false;

  using Operand = std::function<MatrixSource(Context& context, Expr batch, bool cooperative)>;
  Operand left;
  Operand right;
};

plan::Kernel generate_gemm(const Job& job, const GemmProblem& problem);

}  // namespace pumice::gpu
