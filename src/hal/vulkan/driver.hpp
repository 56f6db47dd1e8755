// The driver for Vulkan devices. docs/devices.md lists its options.
#pragma once

#include <memory>

#include "hal/hal.hpp"

namespace pumice::hal::vulkan {

/// Nothing is loaded until it is asked for its devices, which throws DeviceError if there is no loader or no device.
std::shared_ptr<Driver> create_driver();

/// The type of `vkGetInstanceProcAddr`, erased so that users of this header need none of Vulkan's.
using LoaderEntry = void (*)();

/// A driver over a loader that the caller supplies, through which tests watch and fail Vulkan's calls.
std::shared_ptr<Driver> create_driver_over(LoaderEntry entry);

}  // namespace pumice::hal::vulkan
