// What is known about vendors and their drivers beyond what they report.
#include "hal/vulkan/quirks.hpp"

#include <fmt/format.h>

#include <array>
#include <string_view>

#include "base/log.hpp"
#include "hal/vendors.hpp"

namespace pumice::hal::vulkan {
namespace {

constexpr uint32_t kArm = 0x13b5;
constexpr uint32_t kBroadcom = 0x14e4;
constexpr uint32_t kGoogle = 0x1ae0;
constexpr uint32_t kImagination = 0x1010;
constexpr uint32_t kMicrosoft = 0x1414;

struct Vendor {
  uint32_t id;
  std::string_view name;
};

constexpr auto kVendors = std::to_array<Vendor>({
    {.id = kAmdVendor, .name = "AMD"},
    {.id = kAppleVendor, .name = "Apple"},
    {.id = kArm, .name = "Arm"},
    {.id = kBroadcom, .name = "Broadcom"},
    {.id = kGoogle, .name = "Google"},
    {.id = kImagination, .name = "Imagination"},
    {.id = kIntelVendor, .name = "Intel"},
    {.id = kMicrosoft, .name = "Microsoft"},
    {.id = kNvidiaVendor, .name = "NVIDIA"},
    {.id = kQualcommVendor, .name = "Qualcomm"},
    {.id = VK_VENDOR_ID_MESA, .name = "Mesa"},
});

struct Rule {
  Quirk quirk;
  bool (*applies)(const Identity&);
  std::string_view reason;
};

constexpr auto kRules = std::to_array<Rule>({
    {.quirk = Quirk::kAvoidCooperativeMatrices,
     .applies =
         [](const Identity& device) {
           // The mixed-sign dot product arrived with RDNA3, as the matrix instructions did.
           return (device.driver == VK_DRIVER_ID_AMD_PROPRIETARY || device.driver == VK_DRIVER_ID_AMD_OPEN_SOURCE) &&
                  !device.fast_mixed_sign_dot;
         },
     .reason = "AMD's own drivers claim cooperative matrices on GPUs before RDNA3, which lack them"},
    {.quirk = Quirk::kAvoidCooperativeMatrices,
     // Xe2 dropped subgroups of 8.
     .applies = [](const Identity& device) { return device.vendor == kIntelVendor && device.smallest_subgroup < 16; },
     .reason = "cooperative matrices are reported to be slower than plain code on Intel GPUs before Xe2"},
    {.quirk = Quirk::kAvoidCooperativeMatrices,
     .applies = [](const Identity& device) { return device.vendor == kQualcommVendor; },
     .reason = "cooperative matrices are unproven on Adreno, where other runtimes switch them off"},
    {.quirk = Quirk::kAvoidInt64,
     // Its GPUs compute on pairs of words in any case.
     .applies = [](const Identity& device) { return device.driver == VK_DRIVER_ID_NVIDIA_PROPRIETARY; },
     .reason = "NVIDIA's compiler mixes up the values of neighbouring elements in sums of 64-bit integers"},
    {.quirk = Quirk::kAvoidSubgroups,
     .applies =
         [](const Identity& device) { return device.driver == VK_DRIVER_ID_MOLTENVK && device.vendor == kAmdVendor; },
     .reason = "subgroup operations are reported to give wrong results through MoltenVK on AMD GPUs"},
    {.quirk = Quirk::kFusesMultiplyAdd,
     .applies = [](const Identity& device) { return device.driver == VK_DRIVER_ID_NVIDIA_PROPRIETARY; },
     .reason = "NVIDIA's driver rounds an fma once, where Vulkan also allows twice"},
    {.quirk = Quirk::kMisfoldsZeros,
     .applies = [](const Identity& device) { return device.driver == VK_DRIVER_ID_MESA_LLVMPIPE; },
     .reason = "lavapipe takes a float divided by a constant zero to be undefined"},
    {.quirk = Quirk::kLosesNans,
     .applies = [](const Identity& device) { return device.driver == VK_DRIVER_ID_GOOGLE_SWIFTSHADER; },
     .reason = "SwiftShader's exponential of a NaN is infinite, whatever a kernel asks"},
    {.quirk = Quirk::kPacksHalvesToNearest,
     .applies = [](const Identity& device) { return device.driver == VK_DRIVER_ID_NVIDIA_PROPRIETARY; },
     .reason = "NVIDIA's driver rounds to nearest when it packs f16, where Vulkan also allows truncating"},
    {.quirk = Quirk::kSlowNoContraction,
     .applies = [](const Identity& device) { return device.driver == VK_DRIVER_ID_MOLTENVK; },
     .reason = "MoltenVK turns each operation that may not be contracted into a call that is not optimised"},
    {.quirk = Quirk::kSubgroupsAreFixed,
     .applies = [](const Identity& device) { return device.vendor == kNvidiaVendor; },
     .reason = "NVIDIA GPUs have only warps of 32"},
    {.quirk = Quirk::kSubgroupsAreFixed,
     .applies = [](const Identity& device) { return device.driver == VK_DRIVER_ID_GOOGLE_SWIFTSHADER; },
     .reason = "SwiftShader runs every shader on vectors of one width"},
});

}  // namespace

// NVIDIA's driver reports only a size of local memory, which fast kernels use too.
std::vector<std::string_view> spill_statistics(const Identity& identity) {
  switch (identity.driver) {
    case VK_DRIVER_ID_AMD_OPEN_SOURCE:
    case VK_DRIVER_ID_AMD_PROPRIETARY:
      return {"scratchMemUsageInBytes"};
    case VK_DRIVER_ID_INTEL_OPEN_SOURCE_MESA:
      return {"Spills", "Spill Count"};
    case VK_DRIVER_ID_MESA_HONEYKRISP:
      return {"Spills"};
    case VK_DRIVER_ID_MESA_NVK:
      return {"Spills to memory"};
    case VK_DRIVER_ID_MESA_RADV:
      return {"Spilled VGPRs"};
    case VK_DRIVER_ID_MESA_TURNIP:
      return {"STP Count"};  // stores to private memory, which no kernel declares
    default:
      return {};
  }
}

bool has_quirk(const Identity& identity, Quirk quirk) {
  for (const Rule& rule : kRules) {
    if (rule.quirk != quirk || !rule.applies(identity)) continue;
    log_message(LogLevel::kDebug, fmt::format("Vulkan: {}", rule.reason));
    return true;
  }
  return false;
}

std::string vendor_name(uint32_t vendor) {
  for (const auto& [id, name] : kVendors) {
    if (id == vendor) return std::string(name);
  }
  return fmt::format("{:#06x}", vendor);
}

}  // namespace pumice::hal::vulkan
