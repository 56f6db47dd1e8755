// The driver for OpenCL devices.
#pragma once

#include <memory>

#include "hal/hal.hpp"

namespace pumice::hal::opencl {

/// The ICD loader is opened when the driver is first asked for its devices, which throws DeviceError if there are none.
std::shared_ptr<Driver> create_driver();

}  // namespace pumice::hal::opencl
