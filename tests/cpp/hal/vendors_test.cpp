// Telling a GPU's architecture from what its driver reports.
#include "hal/vendors.hpp"

#include <gtest/gtest.h>

#include <utility>
#include <vector>

namespace pumice::hal::testing {
namespace {

TEST(Vendors, EachDriversWayOfNamingAGpuLeadsToItsArchitecture) {
  const std::vector<std::pair<GpuIdentity, std::string_view>> gpus = {
      // Vulkan.
      {{kAmdVendor, "AMD Radeon(TM) Graphics", 64}, "amd-gcn"},
      {{kAmdVendor, "AMD Radeon RX 580 Series (RADV POLARIS10)", 64}, "amd-gcn"},
      {{kAmdVendor, "AMD Radeon RX 6800 XT", 32}, "amd-rdna2"},
      {{kAmdVendor, "AMD Radeon 780M Graphics", 32, true}, "amd-rdna3"},
      {{kAmdVendor, "AMD Radeon RX 9070 XT", 32, true}, "amd-rdna4"},
      {{kAmdVendor, "AMD Radeon Graphics (RADV GFX1201)", 32, true}, "amd-rdna4"},
      {{kAppleVendor, "Apple M2 Max", 4}, "apple"},
      {{kIntelVendor, "Intel(R) Iris(R) Xe Graphics", 8}, "intel-xe"},
      {{kIntelVendor, "Intel(R) Arc(TM) B580 Graphics", 16}, "intel-xe2"},
      {{kNvidiaVendor, "NVIDIA H100 80GB HBM3", 32}, "nvidia"},
      {{kNvidiaVendor, "NVIDIA GeForce RTX 4060", 32}, "nvidia-rtx"},
      {{kQualcommVendor, "Turnip Adreno (TM) 740", 64}, "adreno"},
      {{0x10005, "llvmpipe (LLVM 21.1.0, 256 bits)", 8}, "generic"},
      // OpenCL, where the vendor's id need not be the PCI one.
      {{kAmdVendor, "gfx90c"}, "amd-gcn"},
      {{kAmdVendor, "gfx1030"}, "amd-rdna2"},
      {{kAmdVendor, "gfx1103"}, "amd-rdna3"},
      {{0x1027f00, "Apple M1"}, "apple"},
      {{0x1024500, "Intel(R) UHD Graphics 630"}, "intel-xe"},
      {{0, "QUALCOMM Adreno(TM) 740"}, "adreno"},
      {{0, "Mali-G78"}, "generic"},
  };
  for (const auto& [gpu, name] : gpus) EXPECT_EQ(recognize_architecture(gpu).name, name) << gpu.name;
}

TEST(Vendors, CoresAreEstimatedFromTheProduct) {
  EXPECT_EQ(estimate_cores({kAppleVendor, "Apple M1"}), 8);
  EXPECT_EQ(estimate_cores({kAppleVendor, "Apple M1 Max"}), 32);
  EXPECT_EQ(estimate_cores({kIntelVendor, "Intel(R) Iris(R) Xe Graphics"}), 6);
  EXPECT_EQ(estimate_cores({kIntelVendor, "Intel(R) Arc(TM) A380 Graphics", 8, true, true}), 8);
  EXPECT_EQ(estimate_cores({kIntelVendor, "Intel(R) Arc(TM) A770 Graphics", 8, true, true}), 32);
}

}  // namespace
}  // namespace pumice::hal::testing
