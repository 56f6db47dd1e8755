// The drivers of this process, one of each.
#include "hal/registry.hpp"

#include <array>

#include "base/check.hpp"
#include "hal/cpu/driver.hpp"
#include "hal/opencl/driver.hpp"
#include "hal/process_gate.hpp"
#include "hal/vulkan/driver.hpp"

namespace pumice::hal {
namespace {

struct Entry {
  std::string_view name;
  std::shared_ptr<Driver> (*create)();  // must be quick: a GPU driver loads when first asked for its devices
  std::shared_ptr<Driver> driver;
};

std::span<Entry> entries() {
  // Never destroyed: no driver is, at exit.
  static auto* const kEntries = new std::array{Entry{.name = "cpu", .create = cpu::create_driver},
                                               Entry{.name = "vulkan", .create = vulkan::create_driver},
                                               Entry{.name = "opencl", .create = opencl::create_driver}};
  return *kEntries;
}

std::shared_ptr<Driver> driver_of(Entry& entry) {
  const auto lock = lock_process_tables();
  if (!entry.driver) entry.driver = entry.create();
  return entry.driver;
}

}  // namespace

std::vector<std::string_view> driver_names() {
  std::vector<std::string_view> names;
  for (const Entry& entry : entries()) names.push_back(entry.name);
  return names;
}

std::shared_ptr<Driver> find_driver(std::string_view name) {
  for (Entry& entry : entries()) {
    if (entry.name != name) continue;
    std::shared_ptr<Driver> driver = driver_of(entry);
    driver->devices();
    return driver;
  }
  throw DeviceError(DeviceError::Reason::kMissing, fmt::format("there is no driver {:?}", name));
}

}  // namespace pumice::hal
