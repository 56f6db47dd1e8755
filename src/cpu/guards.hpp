// The checked mode on the CPU, where kernels are compiled ahead and cannot be made to check each access.
#pragma once

#include "plan/backend.hpp"

namespace pumice::cpu {

/// Makes the kernel run on copies of its tensors, each between two guards, and twice, with other bytes in the guards.
/// An out-of-bounds write changes a guard or an operand, and such a read makes the two results differ.
plan::Kernel with_guards(const plan::Plan& plan, const plan::Step& step, plan::Capacity capacity, plan::Kernel kernel);

}  // namespace pumice::cpu
