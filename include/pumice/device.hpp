// Finding and opening devices. Handles are cheap shared values, safe to use from any thread.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "pumice/export.hpp"

namespace pumice {

namespace hal {
class Device;
class Driver;
}  // namespace hal
struct Internals;

struct DeviceInfo {
  int device_id = 0;
  std::string name;
  std::string uri;   ///< Opens this device: "vulkan://0".
  std::string type;  ///< "discrete", "integrated", "virtual", "software" (a GPU emulated on the CPU) or "cpu".
  std::string vendor;
  uint64_t memory_bytes = 0;
  std::string uuid;
  std::string driver_version = {};  ///< In the driver's own terms. It changes when the driver does.
};

struct MemoryStats {
  uint64_t live_buffers = 0;
  uint64_t live_bytes = 0;
  uint64_t peak_bytes = 0;
  uint64_t reserved_bytes = 0;  ///< Taken from the system, in use or not.
  uint64_t budget_bytes = 0;    ///< What the process can expect to be given.
};

/// An open device. It stays open while any handle, model or array uses it.
class PUMICE_API Device {
 public:
  explicit Device(std::shared_ptr<hal::Device> device);

  const DeviceInfo& info() const;
  MemoryStats memory_stats() const;
  /// Returns unused memory to the system, with the working memory of all models that are not running.
  void trim() const;

  bool operator==(const Device&) const = default;

 private:
  friend Internals;
  std::shared_ptr<hal::Device> impl_;
};

/// One way to reach devices. There is one of each per process.
class PUMICE_API Driver {
 public:
  explicit Driver(std::shared_ptr<hal::Driver> driver) : driver_(std::move(driver)) {}

  std::string name() const;
  std::vector<DeviceInfo> query_available_devices() const;
  /// Opens a device anew, apart from the one that `get_device` shares.
  Device create_device(int device_id) const;
  Device create_device_by_uri(std::string_view uri) const;

  bool operator==(const Driver&) const = default;

 private:
  std::shared_ptr<hal::Driver> driver_;
};

/// The names of the drivers that load on this machine. "cpu" is always among them.
PUMICE_API std::vector<std::string> query_available_drivers();
PUMICE_API Driver get_driver(std::string_view name);

/// Opens `driver[://[index or UUID][?key=value&...]]`. With `cache`, URIs that mean the same give the same device.
PUMICE_API Device get_device(std::string_view uri, bool cache = true);

/// The first of `uris` that opens. With none, the first of PUMICE_DEFAULT_DEVICE that does, and without that
/// variable the best hardware GPU, or else the CPU.
PUMICE_API Device get_first_device(const std::vector<std::string>& uris = {});

}  // namespace pumice
