// An OpenCL device, as the rest of Pumice sees it.
#pragma once

#include <cstdint>
#include <memory>

#include "hal/hal.hpp"
#include "hal/opencl/platforms.hpp"

namespace pumice::hal::opencl {

/// Live buffers may take `limit_bytes` together.
std::shared_ptr<Device> open_device(PhysicalDevice physical, uint64_t limit_bytes);

}  // namespace pumice::hal::opencl
