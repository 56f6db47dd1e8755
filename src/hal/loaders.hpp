// Where each system keeps the libraries through which GPU drivers are reached.
#pragma once

#include <string>
#include <vector>

#include "base/shared_library.hpp"
#include "base/system.hpp"

namespace pumice::hal {

// The files to try, in order. An environment variable may name the only one.
std::vector<std::string> vulkan_loaders(os::System system = os::kSystem);
std::vector<std::string> opencl_loaders(os::System system = os::kSystem);

/// The first of `files` that opens. Throws std::runtime_error, with the reason of the first if none does.
SharedLibrary open_first(const std::vector<std::string>& files);

}  // namespace pumice::hal
