// The drivers of this process, one of each.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "hal/hal.hpp"

namespace pumice::hal {

/// The drivers that Pumice has, whether or not they load on this machine. The CPU is first, and the GPU drivers
/// follow in the order of preference.
std::vector<std::string_view> driver_names();

/// Loads the driver on first use, and no other. Throws DeviceError if it is unknown or does not load.
std::shared_ptr<Driver> find_driver(std::string_view name);

}  // namespace pumice::hal
