// The driver for the host's own processor.
#pragma once

#include <memory>

#include "hal/hal.hpp"

namespace pumice::hal::cpu {

/// It has one device. docs/devices.md lists its options.
std::shared_ptr<Driver> create_driver();

}  // namespace pumice::hal::cpu
