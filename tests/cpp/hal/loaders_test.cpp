// Where the loaders of Vulkan and OpenCL are looked for.
#include "hal/loaders.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "../environment.hpp"

namespace pumice::hal {
namespace {

TEST(Loaders, OnMacosTheSdkComesFirstAndMoltenVkAloneLast) {
  const std::string earlier = os::environment_variable("VULKAN_SDK");
  set_environment_variable("VULKAN_SDK", "/sdk");
  const std::vector<std::string> files = vulkan_loaders(os::System::kMacos);
  set_environment_variable("VULKAN_SDK", earlier);
  const auto place = [&](const char* file) { return std::ranges::find(files, file) - files.begin(); };
  EXPECT_EQ(place("/sdk/lib/libvulkan.1.dylib"), 0);
  EXPECT_LT(place("/opt/homebrew/lib/libvulkan.1.dylib"), place("/opt/homebrew/lib/libMoltenVK.dylib"));
  EXPECT_LT(place("/opt/homebrew/lib/libMoltenVK.dylib"), std::ssize(files));
}

TEST(Loaders, IfNoneOpensTheErrorNamesTheFirst) {
  try {
    open_first({"absent-first", "absent-second"});
    FAIL();
  } catch (const std::runtime_error& error) {
    EXPECT_NE(std::string_view(error.what()).find("absent-first"), std::string_view::npos);
  }
}

}  // namespace
}  // namespace pumice::hal
