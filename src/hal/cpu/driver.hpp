// The driver for the host's own processor.
#pragma once

#include <memory>

#include "hal/hal.hpp"

namespace pumice::hal::cpu {

/// It has one device. Its options are `threads=N`, and `isa=avx512|avx2|neon|baseline` to cap the instruction set.
std::shared_ptr<Driver> create_driver();

}  // namespace pumice::hal::cpu
