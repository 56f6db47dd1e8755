// Telling whether two steps do the same work on different tensors, as those of a model's repeated layers do.
#pragma once

#include <span>

#include "plan/plan.hpp"

namespace pumice::cpu {

/// A step, and the tensor at each of its bindings.
struct BoundStep {
  const plan::Step& step;
  std::span<const plan::TensorId> tensors;
};

/// Whether any routine for one of them, given the other's bindings, does the other's work.
bool are_twins(const plan::Plan& plan, const BoundStep& a, const BoundStep& b);

}  // namespace pumice::cpu
