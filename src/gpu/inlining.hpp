// Merges steps around mat-vecs, where the wait between two kernels is longer than either's work.
//
// A small row or map step that makes a mat-vec's left operand, such as a norm, is done again by every workgroup of the
// mat-vec. A mat-vec of one row whose result only one step loads is computed there, element by element: that joins the
// two halves of a gated layer, or a projection and its rotation. Whether a matmul has few rows depends on the
// capacity.
#pragma once

#include <optional>

#include "plan/backend.hpp"

namespace pumice::gpu {

struct FragmentLayout;

/// The plan with fewer steps over the same tensors, or nothing if none merge. `layout` is as in a Job.
std::optional<plan::Plan> inline_small_steps(const plan::Plan& plan, plan::Capacity capacity, const Target& target,
                                             const FragmentLayout* layout);

}  // namespace pumice::gpu
