// Mat-vec: a matmul with so few rows that its time goes to reading the weights.
#pragma once

#include "gpu/kernels/context.hpp"

namespace pumice::gpu {

/// An inlined row or map step leaves its result in shared memory, in runs of this many elements.
inline constexpr int kStagedRun = 4;

bool is_matvec(const Job& job, const plan::Step& step);

/// For a step that `is_matvec` accepts, and for any that has inlined steps.
plan::Kernel generate_matvec(const Job& job);

}  // namespace pumice::gpu
