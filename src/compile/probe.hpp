// Trying a GPU's fast paths once for each version of its driver, and doing without those that fail.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "hal/hal.hpp"

namespace pumice::compile {

/// A device that has just been opened, less the fast paths that fail on it. Each of those is logged as a warning.
std::shared_ptr<hal::Device> without_faulty_fast_paths(std::shared_ptr<hal::Device> device);

/// What that took from the device of this URI.
std::vector<std::string> faulty_fast_paths(const DeviceInfo& device);

}  // namespace pumice::compile
