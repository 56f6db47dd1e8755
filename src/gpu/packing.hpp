// Lays constant weights out as the GPU's kernels read them fastest.
#pragma once

#include "base/target.hpp"
#include "plan/plan.hpp"

namespace pumice::gpu {

/// A GEMM's weights get one line for each output, along K, with zeros up to a whole chunk. For cooperative
/// matrices the lines are cut into panels, and K then has two digits. A depthwise filter gets its channels
/// last. Weights that lie so already are left alone, and so stay shared with a lookup.
void pack_weights(plan::Plan& plan, const Target& target);

}  // namespace pumice::gpu
