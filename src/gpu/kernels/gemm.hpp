// The matrix product, which matmul and convolution give their operands to.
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
  bool lies_along_depth = false;  ///< Both operands do.

  using Operand = std::function<MatrixSource(Context& context, Expr batch, bool cooperative)>;
  Operand left;
  Operand right;
  bool gathers_singly = false;  ///< A convolution's channels do not come in whole chunks of f16.
};

inline bool multiplies_bytes(const Job& job) { return job.dtype(job.operand(0).tensor) == DType::kU8; }

plan::Kernel generate_gemm(const Job& job, const GemmProblem& problem);

}  // namespace pumice::gpu
