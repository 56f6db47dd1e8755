// Packing constant weights once, in the order that their kernels read them.
#pragma once

#include "cpu/simd/simd.hpp"
#include "plan/plan.hpp"

namespace pumice::cpu {

/// Points each anchor whose second operand is a constant at a packed copy.
///
/// A product's B becomes, for each group, panels of [depth, panel width]; the last is narrower, and is padded with
/// zeros to whole vectors. A depthwise filter becomes [taps, channels]. For Winograd's method the depth is
/// [points, channels].
void pack_weights(plan::Plan& plan, const Simd& simd);

}  // namespace pumice::cpu
