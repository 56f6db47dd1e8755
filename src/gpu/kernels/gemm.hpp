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

  using Operand = std::function<MatrixSource(Context& context, Expr batch)>;
  Operand left;
  Operand right;
  int left_run = kLongestChunk;  ///< Of a convolution's channels.
  int64_t taps = 1;              ///< Of its window.
  Size scratch_words = 0;        ///< How much of the kernel's scratch memory an earlier launch has filled.

  /// Whether a chunk of f16 takes several loads.
  bool gathers_singly() const { return left_run < kFragmentTiles.per_chunk(); }
};

inline bool multiplies_bytes(const Job& job) { return job.dtype(job.operand(0).tensor) == DType::kU8; }

plan::Kernel generate_gemm(const Job& job, const GemmProblem& problem, const Engine& engine);

}  // namespace pumice::gpu
