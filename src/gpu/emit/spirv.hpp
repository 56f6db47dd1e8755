// Prints the kernel IR as SPIR-V for Vulkan.
#pragma once

#include <cstdint>
#include <vector>

#include "gpu/lang/ir.hpp"

namespace pumice::gpu {

/// Throws UnsupportedError if the kernel uses a type that the target lacks.
std::vector<uint32_t> emit_spirv(const KernelIr& kernel, const Target& target);

}  // namespace pumice::gpu
