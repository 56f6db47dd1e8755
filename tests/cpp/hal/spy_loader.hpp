// A Vulkan loader that passes calls on to the real one, but notes them, and fails the one that it is told to.
#pragma once

#include <string>
#include <vector>

#include "hal/hal.hpp"
#include "hal/vulkan/api.hpp"

namespace pumice::hal::testing::spy {

/// Opens lavapipe under validation. It poses as a discrete card, so that the paths for hardware run too.
std::shared_ptr<Device> open_device();

/// The names of the watched calls since the last time. A barrier is noted as "compute > compute transfer", say.
std::vector<std::string> take_calls();

/// Makes the watched call that can fail, `skipped` such calls from now, give `result` and do nothing.
void plant_failure(int skipped, VkResult result);
/// Removes the planted failure, and gives the name of the call that it struck, if any.
std::string remove_failure();

}  // namespace pumice::hal::testing::spy
