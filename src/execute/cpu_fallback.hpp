// Running a step on the CPU because its GPU cannot.
#pragma once

#include <functional>

#include "compile/kernel_set.hpp"

namespace pumice::execute {

/// Copies the step's tensors from `device`, where `find` says that they are, and copies back those that it writes.
void run_on_cpu(hal::Device& device, const plan::Step& step, const compile::BuiltKernel& kernel,
                const std::function<hal::BufferRange(plan::TensorId)>& find);

}  // namespace pumice::execute
