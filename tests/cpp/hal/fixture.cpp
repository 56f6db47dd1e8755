// What the tests of drivers share: opening devices, and failing on any finding of the validation layer.
#include "fixture.hpp"

#include <stdexcept>
#include <utility>

#include "base/system.hpp"
#include "hal/registry.hpp"
#include "hal/uri.hpp"
#include "pumice/log.hpp"

namespace pumice::hal::testing {

std::optional<int> find_device(const Driver& driver, std::string_view product) {
  for (const DeviceInfo& info : driver.devices()) {
    if (info.name.starts_with(product)) return info.device_id;
  }
  return std::nullopt;
}

int lavapipe_id(const Driver& driver) {
  if (const std::optional<int> id = find_device(driver, "llvmpipe")) return *id;
  throw std::runtime_error("lavapipe is missing; `./dev test` and `./dev exec` put it in reach");
}

std::shared_ptr<Device> open_device(const std::string& uri) {
  DeviceUri parsed = parse_uri(uri);
  const std::shared_ptr<Driver> driver = find_driver(parsed.driver);
  if (parsed.driver != "vulkan") {
    // OpenCL lists the devices that run on the CPU last.
    const int last = driver->devices().back().device_id;
    return driver->open(parsed.device.empty() ? last : std::stoi(parsed.device), parsed.options);
  }
  if (os::kSystem == os::System::kLinux) parsed.options.emplace("validate", "1");  // only there is the layer set up
  return driver->open(parsed.device.empty() ? lavapipe_id(*driver) : std::stoi(parsed.device), parsed.options);
}

std::optional<DeviceError::Reason> reason_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const DeviceError& error) {
    return error.reason();
  }
  return std::nullopt;
}

void ValidatedTest::SetUp() {
  set_log_callback([this](LogLevel /*level*/, std::string_view message) {
    const std::scoped_lock lock(mutex_);
    warnings_.emplace_back(message);
  });
}

void ValidatedTest::TearDown() {
  set_log_callback({});
  for (const std::string& warning : take_warnings()) ADD_FAILURE() << warning;
}

std::vector<std::string> ValidatedTest::take_warnings() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(warnings_, {});
}

}  // namespace pumice::hal::testing
