// Rounding activations to 8 bits, for weights whose format allows it, so that a matmul can use dot products of bytes.
//
// Each block of a row gets the scale that takes its largest magnitude to 127, as in ONNX Runtime and llama.cpp. The
// products of a block are summed exactly, and the blocks in f32.
#pragma once

#include "gpu/kernels/gemm.hpp"

namespace pumice::gpu {

/// Whether the step is a matmul whose activations may be rounded, on a device that gains from it.
bool may_round_activations(const Job& job, const plan::Step& step);

struct RoundedBlock {
  std::vector<Expr> words;  ///< Of i8, in the order of the weights that they will meet.
  Expr scale;               ///< Not finite if a value is not.
  Expr sum;                 ///< Of the bytes, as an i32. A weight's zero point and minimum are multiplied by it.
};

RoundedBlock round_block(const Exprs& values, int weight_bits);

/// A tiled GEMM on dot products, after a launch that rounds its left operand into scratch memory. Gives nothing if
/// that would not fit one binding.
std::optional<plan::Kernel> generate_rounded_matmul(const Job& job);

}  // namespace pumice::gpu
