// Who made a GPU, and which architecture it has, from the little that drivers say.
#include "hal/vendors.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <initializer_list>

#include "hal/architectures.hpp"

namespace pumice::hal {
namespace {

// `word` is in lower case.
bool mentions(const GpuIdentity& gpu, std::string_view word) {
  return !std::ranges::search(gpu.name, word, {}, [](unsigned char letter) { return std::tolower(letter); }).empty();
}

bool mentions_any(const GpuIdentity& gpu, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words, [&](std::string_view word) { return mentions(gpu, word); });
}

// OpenCL on macOS and on Adreno has vendor ids of its own.
uint32_t vendor_of(const GpuIdentity& gpu) {
  for (const uint32_t known : {kAmdVendor, kAppleVendor, kIntelVendor, kNvidiaVendor, kQualcommVendor}) {
    if (gpu.vendor == known) return known;
  }
  if (mentions(gpu, "radeon")) return kAmdVendor;
  if (mentions(gpu, "apple m")) return kAppleVendor;
  if (mentions(gpu, "intel") && mentions(gpu, "graphics")) return kIntelVendor;
  if (mentions(gpu, "adreno")) return kQualcommVendor;
  return gpu.vendor;
}

// Vulkan tells the generations apart by their features, up to RDNA3. OpenCL names the instruction set or the chip.
std::string_view amd_architecture(const GpuIdentity& gpu) {
  if (mentions_any(gpu, {"gfx12", "rx 90", "pro r9"})) return "amd-rdna4";
  if (gpu.fast_mixed_sign_dot || mentions_any(gpu, {"gfx11", "navi3", "phoenix"})) return "amd-rdna3";
  if (gpu.smallest_subgroup == 32 || mentions_any(gpu, {"gfx10", "navi", "rembrandt", "vangogh"})) return "amd-rdna2";
  return "amd-gcn";
}

std::string_view architecture_name(const GpuIdentity& gpu) {
  switch (vendor_of(gpu)) {
    case kAmdVendor:
      return amd_architecture(gpu);
    case kAppleVendor:
      return "apple";
    case kIntelVendor:  // Xe2 dropped subgroups of 8
      return gpu.smallest_subgroup >= 16 ? "intel-xe2" : "intel-xe";
    case kNvidiaVendor:
      return mentions_any(gpu, {"geforce", "rtx", "quadro"}) ? "nvidia-rtx" : "nvidia";
    case kQualcommVendor:
      return "adreno";
    default:
      return "generic";
  }
}

struct Product {
  uint32_t vendor;
  std::string_view word;
  int cores;
};

// The first that matches counts. A line of products has the cores of a usual member.
constexpr auto kProducts = std::to_array<Product>({
    {kAppleVendor, "ultra", 60},
    {kAppleVendor, "max", 32},
    {kAppleVendor, "pro", 16},
    {kIntelVendor, " a3", 8},
    {kIntelVendor, " a5", 24},
    {kIntelVendor, " b5", 20},
    {kIntelVendor, "iris", 6},
    {kIntelVendor, "hd graphics", 2},
    {kQualcommVendor, "adreno", 6},
});

}  // namespace

const GpuArchitecture& recognize_architecture(const GpuIdentity& gpu) {
  return architecture_named(architecture_name(gpu)).description;
}

int estimate_cores(const GpuIdentity& gpu) {
  for (const Product& product : kProducts) {
    if (product.vendor == vendor_of(gpu) && mentions(gpu, product.word)) return product.cores;
  }
  return gpu.is_discrete ? 32 : 8;  // a middling card, and a laptop's GPU
}

}  // namespace pumice::hal
