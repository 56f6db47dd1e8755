// A GEMM as its generators see it. Matmul and convolution each describe their operands this way.
#pragma once

#include "gpu/kernels/tile_accumulator.hpp"

namespace pumice::gpu {

struct GemmProblem {
  Size batch;
  Size rows;
  Size columns;
  Size k_extent;
  /// A convolution's batch is its groups, whose results lie side by side in the step's space, not stacked.
  bool is_convolution = false;
  bool lies_along_k = false;  ///< Both operands are contiguous along K.

  using Operand = std::function<MatrixSource(Context& context, Expr batch, bool cooperative)>;
  Operand left;
  Operand right;
  bool gathers_singly = false;  ///< A convolution's channels do not come in whole chunks of f16.
};

inline bool multiplies_bytes(const Job& job) { return job.dtype(job.operand(0).tensor) == DType::kU8; }

plan::Kernel generate_gemm(const Job& job, const GemmProblem& problem);

}  // namespace pumice::gpu
