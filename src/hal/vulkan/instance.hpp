// Vulkan instances, and the physical devices in them that Pumice can use.
#pragma once

#include <vector>

#include "hal/vulkan/api.hpp"
#include "pumice/device.hpp"

namespace pumice::hal::vulkan {

struct PhysicalDevice {
  InstanceApi api;
  VkPhysicalDevice handle = VK_NULL_HANDLE;
  DeviceInfo info;
  VkPhysicalDeviceMemoryProperties memory = {};
  uint32_t main_heap = 0;  ///< The largest of the device's own.
  uint32_t queue_family = 0;
  uint32_t timestamp_bits = 0;  ///< Of that family; 0 if it has no timestamps.
};

/// Creates an instance, which is never destroyed, and gives its devices with Vulkan 1.1 and compute: the discrete ones
/// first and the software ones last. With `validate`, the validation layer's findings go to the log.
/// Throws DeviceError if there is no such device.
std::vector<PhysicalDevice> create_instance(PFN_vkGetInstanceProcAddr loader, bool validate);

}  // namespace pumice::hal::vulkan
