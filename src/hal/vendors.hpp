// Who made a GPU, and which architecture it has, from the little that drivers say.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/target.hpp"

namespace pumice::hal {

// The vendors' PCI ids.
inline constexpr uint32_t kAmdVendor = 0x1002;
inline constexpr uint32_t kAppleVendor = 0x106b;
inline constexpr uint32_t kIntelVendor = 0x8086;
inline constexpr uint32_t kNvidiaVendor = 0x10de;
inline constexpr uint32_t kQualcommVendor = 0x5143;

/// What a GPU's driver reports, through either API. A field that it does not report is zero.
struct GpuIdentity {
  uint32_t vendor = 0;  ///< A PCI id, or else the vendor is looked for in the name.
  std::string_view name;
  int smallest_subgroup = 0;
  bool fast_mixed_sign_dot = false;  ///< It has an instruction for packed 8-bit dot products of mixed signs.
  bool is_discrete = false;
};

/// The generic description, for a GPU that is not known.
const GpuArchitecture& recognize_architecture(const GpuIdentity& gpu);

/// For a GPU whose driver does not count them.
int estimate_cores(const GpuIdentity& gpu);

}  // namespace pumice::hal
