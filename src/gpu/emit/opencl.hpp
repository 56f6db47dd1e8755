// Prints the kernel IR as OpenCL C 1.2.
#pragma once

#include "gpu/lang/ir.hpp"
#include "hal/hal.hpp"

namespace pumice::gpu {

/// Throws UnsupportedError if the kernel uses a type that the target lacks. It must use no subgroups or fragments.
OpenClKernel emit_opencl(const KernelIr& kernel, int bindings, const Target& target);

}  // namespace pumice::gpu
