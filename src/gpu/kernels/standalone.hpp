// Generators for the primitives that fuse with nothing. The job's step holds their operands.
#pragma once

#include "gpu/kernels/context.hpp"

namespace pumice::gpu {

plan::Kernel generate_scan(const Job& job, const op::Scan& scan);
plan::Kernel generate_sort(const Job& job, const op::Sort& sort);
plan::Kernel generate_concat(const Job& job);
plan::Kernel generate_suppression(const Job& job);
plan::Kernel generate_forest(const Job& job, const op::Forest& forest);

/// A u32 that is ordered as the f32 is, and is never 0. The two zeros are equal, and NaN is the greatest.
Expr ordered_bits_of(Expr score);

}  // namespace pumice::gpu
