// What is known about vendors and their drivers beyond what they report.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "hal/vulkan/api.hpp"

namespace pumice::hal::vulkan {

/// What tells one kind of device from another. A field that the device does not report is zero.
struct Identity {
  uint32_t vendor = 0;
  uint32_t driver = 0;  ///< A VkDriverId.
  uint32_t smallest_subgroup = 0;
  bool fast_mixed_sign_dot = false;  ///< It has an instruction for packed 8-bit dot products of mixed signs.
};

enum class Quirk : uint8_t {
  kAvoidCooperativeMatrices,
  kAvoidInt64,
  kAvoidSubgroups,
  kFusesMultiplyAdd,
  kLosesNans,
  kMisfoldsZeros,
  kPacksHalvesToNearest,
  kSlowNoContraction,
  kSubgroupsAreFixed,  ///< Every kernel runs in full subgroups of the reported size, without being asked to.
};

bool has_quirk(const Identity& identity, Quirk quirk);

/// The names under which the driver's statistics of a pipeline count its spills, if they are known to.
std::vector<std::string_view> spill_statistics(const Identity& identity);

std::string vendor_name(uint32_t vendor);

}  // namespace pumice::hal::vulkan
