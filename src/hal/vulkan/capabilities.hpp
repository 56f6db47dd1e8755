// What a physical device can do, and opening it with that switched on.
#pragma once

#include <string_view>
#include <vector>

#include "base/target.hpp"
#include "hal/vulkan/instance.hpp"

namespace pumice::hal::vulkan {

struct Capabilities {
  Target target;
  // What a pipeline must ask for, to be sure of the target's subgroups.
  bool ask_full_subgroups = false;
  bool ask_subgroup_size = false;
  bool reports_memory_budget = false;
  bool reports_statistics = false;  ///< Of pipelines.
  std::vector<std::string_view> spill_statistics = {};
  double seconds_per_tick = 0;  ///< Of timestamps.
};

Capabilities query_capabilities(const PhysicalDevice& device);

/// Creates a device with one queue, and every feature that its capabilities rest on. Throws DeviceError.
DeviceApi create_device(const PhysicalDevice& device, const Capabilities& capabilities);

}  // namespace pumice::hal::vulkan
