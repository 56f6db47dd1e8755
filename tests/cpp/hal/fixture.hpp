// What the tests of drivers share: opening devices, and failing on any finding of the validation layer.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "hal/hal.hpp"
#include "kernels.hpp"
#include "pumice/errors.hpp"

namespace pumice::hal::testing {

/// The index of the first device whose name starts with `product`.
std::optional<int> find_device(const Driver& driver, std::string_view product);

/// The index of lavapipe among a Vulkan driver's devices. Throws if it is missing: that is a failure, not a skip.
int lavapipe_id(const Driver& driver);

/// Opens the device that `uri` names, Vulkan's under validation. "vulkan" alone means lavapipe, and "opencl" PoCL.
std::shared_ptr<Device> open_device(const std::string& uri);

/// The reason of the DeviceError that `action` throws, if it throws one.
std::optional<DeviceError::Reason> reason_of(const std::function<void()>& action);

/// Fails if a warning is logged that the test does not take.
class ValidatedTest : public ::testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;
  std::vector<std::string> take_warnings();

 private:
  std::mutex mutex_;
  std::vector<std::string> warnings_;
};

}  // namespace pumice::hal::testing
