// The optional instructions that kernels use where a device has them, and a trial of each.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "hal/hal.hpp"

namespace pumice::gpu {

/// The names of those that the target has.
std::vector<std::string> list_fast_paths(const Target& target);

/// Those that give wrong results on the device, or that its driver rejects. Where none does, this builds a single
/// kernel, and one more for the layout of fragments. Gives nothing if even a kernel with no fast path fails.
std::optional<std::vector<std::string>> find_faulty_fast_paths(hal::Device& device);

/// Takes a fast path from the target, with those that rest on it.
void switch_off(std::string_view fast_path, Target& target);

}  // namespace pumice::gpu
