// The generators, one for each kind of step.
#pragma once

#include "gpu/kernels/context.hpp"
#include "gpu/kernels/point.hpp"

namespace pumice::gpu {

plan::Kernel generate_map(const Job& job);
plan::Kernel generate_rows(const Job& job);
plan::Kernel generate_matmul(const Job& job);
plan::Kernel generate_convolution(const Job& job, const op::Convolution& convolution);
plan::Kernel generate_depthwise(const Job& job, const op::Convolution& convolution);
plan::Kernel generate_pool(const Job& job, const op::Pool& pool);
plan::Kernel generate_attention(const Job& job, const op::Attention& attention);
plan::Kernel generate_attention_matmul(const Job& job, const op::AttentionMatMul& matmul);

/// Whether each output channel of a convolution step comes from a single input channel, of several.
bool is_depthwise(const plan::Anchor& anchor);

/// Computes the anchor's results for `width` columns of a row.
using AnchorFunction = std::function<Exprs(Context& context, Expr row, Expr column, int width)>;

/// A launch in which each thread computes a few columns by itself, and takes them through the step's body.
plan::Launch launch_pointwise(const Job& job, std::string name, int width, const AnchorFunction& anchor);

}  // namespace pumice::gpu
