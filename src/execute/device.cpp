// Finding and opening devices: URIs, the shared devices, and the default.
#include "pumice/device.hpp"

#include <fmt/ranges.h>

#include <map>
#include <utility>

#include "base/check.hpp"
#include "base/log.hpp"
#include "base/system.hpp"
#include "compile/probe.hpp"
#include "execute/pooled_device.hpp"
#include "hal/leak_report.hpp"
#include "hal/options.hpp"
#include "hal/process_gate.hpp"
#include "hal/registry.hpp"
#include "hal/uri.hpp"

namespace pumice {
namespace {

using Reason = DeviceError::Reason;

constexpr std::string_view kCpu = "cpu";

/// None if the driver does not load.
std::vector<DeviceInfo> devices_of(std::string_view driver) {
  try {
    return hal::find_driver(driver)->devices();
  } catch (const DeviceError& error) {
    log_message(LogLevel::kDebug, error.what());
    return {};
  }
}

[[noreturn]] void fail_missing(std::string_view problem, std::string_view driver) {
  std::vector<std::string> present;
  for (const std::string_view name : hal::driver_names()) {
    if (driver == kCpu && name != kCpu) continue;  // even a mistaken request for the CPU loads no GPU driver
    for (const DeviceInfo& info : devices_of(name)) present.push_back(fmt::format("{} ({})", info.uri, info.name));
  }
  throw DeviceError(Reason::kMissing, fmt::format("{}; the devices present are {}", problem, fmt::join(present, ", ")));
}

std::shared_ptr<hal::Driver> require_driver(std::string_view name) {
  try {
    return hal::find_driver(name);
  } catch (const DeviceError& error) {
    if (error.reason() != Reason::kMissing) throw;
    fail_missing(error.what(), name);
  }
}

int require_device_id(const hal::Driver& driver, const hal::DeviceUri& uri) {
  for (const DeviceInfo& info : driver.devices()) {
    if (uri.selects(info)) return info.device_id;
  }
  fail_missing(fmt::format("there is no device {}://{}", uri.driver, uri.device), uri.driver);
}

std::shared_ptr<hal::Device> with_pool(std::shared_ptr<hal::Device> device) {
  if (dynamic_cast<const execute::PooledDevice*>(device.get()) != nullptr) return device;
  return std::make_shared<execute::PooledDevice>(std::move(device));
}

std::shared_ptr<hal::Device> open(hal::Driver& driver, int device_id, const hal::DeviceOptions& options) {
  return with_pool(hal::with_leak_report(compile::without_faulty_fast_paths(driver.open(device_id, options))));
}

/// The devices that `get_device` shares, by the one spelling of their URIs. Guarded by `lock_process_tables`.
std::map<std::string, std::shared_ptr<hal::Device>>& shared_devices() {
  static auto* const kDevices = new std::map<std::string, std::shared_ptr<hal::Device>>;  // none is destroyed at exit
  return *kDevices;
}

std::shared_ptr<hal::Device> shared_device(hal::Driver& driver, int device_id, const hal::DeviceOptions& options) {
  const std::string key = hal::format_uri(driver.name(), device_id, options);
  {
    const auto lock = hal::lock_process_tables();
    const auto found = shared_devices().find(key);
    if (found != shared_devices().end() && !found->second->is_lost()) return found->second;
  }
  // Opening and closing are slow, so both happen outside the lock. Of threads that race, the first back wins.
  std::shared_ptr<hal::Device> spare = open(driver, device_id, options);
  const auto lock = hal::lock_process_tables();
  std::shared_ptr<hal::Device>& shared = shared_devices()[key];
  if (!shared || shared->is_lost()) shared.swap(spare);
  return shared;
}

Device first_that_opens(const std::vector<std::string>& uris, std::string_view source) {
  for (const std::string& uri : uris) hal::parse_uri(uri);  // a typing mistake shows on every machine
  std::vector<std::string> problems;
  for (const std::string& uri : uris) {
    try {
      return get_device(uri);
    } catch (const DeviceError& error) {
      problems.push_back(fmt::format("{}: {}", uri, error.what()));
    }
  }
  throw DeviceError(Reason::kMissing, fmt::format("no device of {} opens\n  {}", source, fmt::join(problems, "\n  ")));
}

/// Loads no driver that could not do better than what is already found.
Device best_device() {
  // Drivers may class one GPU differently. The first to list it decides, and so is also the first to be tried for it.
  std::map<std::string, std::string> types_by_uuid;
  for (const std::string_view type : {"discrete", "integrated", "virtual"}) {
    for (const std::string_view driver : hal::driver_names()) {
      for (const DeviceInfo& info : devices_of(driver)) {
        const std::string& identity = info.uuid.empty() ? info.uri : info.uuid;
        if (types_by_uuid.try_emplace(identity, info.type).first->second != type) continue;
        try {
          return get_device(info.uri);
        } catch (const DeviceError& error) {
          log_message(LogLevel::kWarning, fmt::format("{} is passed over as the default: {}", info.uri, error.what()));
        }
      }
    }
  }
  return get_device(kCpu);
}

}  // namespace

Device::Device(std::shared_ptr<hal::Device> device) : impl_(with_pool(std::move(device))) {}

const DeviceInfo& Device::info() const { return impl_->info(); }

MemoryStats Device::memory_stats() const { return impl_->memory_stats(); }

void Device::trim() const { impl_->trim(); }

std::string Driver::name() const { return driver_->name(); }

std::vector<DeviceInfo> Driver::query_available_devices() const { return driver_->devices(); }

Device Driver::create_device(int device_id) const {
  return Device(
      open(*driver_, require_device_id(*driver_, {.driver = name(), .device = std::to_string(device_id)}), {}));
}

Device Driver::create_device_by_uri(std::string_view uri) const {
  const hal::DeviceUri parsed = hal::parse_uri(uri);
  require<InputError>(parsed.driver == name(), "the {} driver cannot open {:?}, which names another driver", name(),
                      uri);
  return Device(open(*driver_, require_device_id(*driver_, parsed), parsed.options));
}

std::vector<std::string> query_available_drivers() {
  std::vector<std::string> names;
  for (const std::string_view name : hal::driver_names()) {
    if (!devices_of(name).empty()) names.emplace_back(name);
  }
  return names;
}

Driver get_driver(std::string_view name) { return Driver(require_driver(name)); }

Device get_device(std::string_view uri, bool cache) {
  const hal::DeviceUri parsed = hal::parse_uri(uri);
  const std::shared_ptr<hal::Driver> driver = require_driver(parsed.driver);
  const int device_id = require_device_id(*driver, parsed);
  return Device(cache ? shared_device(*driver, device_id, parsed.options) : open(*driver, device_id, parsed.options));
}

Device get_first_device(const std::vector<std::string>& uris) {
  if (!uris.empty()) return first_that_opens(uris, "those given");
  constexpr const char* kVariable = "PUMICE_DEFAULT_DEVICE";
  const std::vector<std::string> defaults = hal::split_uris(os::environment_variable(kVariable));
  return defaults.empty() ? best_device() : first_that_opens(defaults, kVariable);
}

}  // namespace pumice
