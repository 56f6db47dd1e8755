// A Vulkan device, as the rest of Pumice sees it.
#pragma once

#include <memory>

#include "hal/hal.hpp"
#include "hal/vulkan/capabilities.hpp"

namespace pumice::hal::vulkan {

/// `capabilities` may be less than the device has. Live buffers may take up to `limit_bytes` together.
std::shared_ptr<Device> open_device(const PhysicalDevice& physical, const Capabilities& capabilities,
                                    uint64_t limit_bytes);

}  // namespace pumice::hal::vulkan
