// Packing constant weights once, in the order that their kernels read them.
#pragma once

#include "cpu/simd/simd.hpp"
#include "plan/plan.hpp"

namespace pumice::cpu {

/// Points each anchor whose second operand is a constant at a packed copy.
///
/// A GEMM's B becomes, for each group, panels of [K, panel width]; the last is narrower, and is padded with
/// zeros to whole vectors.
/// - Bytes come four to a word along K. After all panels, a byte for each says whether its bytes are small.
/// - 16-bit floats and codes are as NarrowPanel says. The scales of codes, and then their zero points, follow all
///   panels, in panels of their own.
/// - For Winograd's method it is as WinogradFilter says.
///
/// A depthwise filter becomes [taps, channels]. Codes are packed even if `fast_paths` says to pack nothing.
void pack_weights(plan::Plan& plan, const Simd& simd, const FastPaths& fast_paths);

}  // namespace pumice::cpu
