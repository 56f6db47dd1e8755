// The driver for OpenCL devices: loading it, and reading a device's options.
#include "hal/opencl/driver.hpp"

#include <mutex>
#include <optional>
#include <utility>

#include "base/check.hpp"
#include "hal/llvm_clash.hpp"
#include "hal/loaders.hpp"
#include "hal/opencl/device.hpp"
#include "hal/options.hpp"
#include "hal/uri.hpp"

namespace pumice::hal::opencl {
namespace {

using Reason = DeviceError::Reason;

constexpr const char* kName = "opencl";

Api open_loader() {
  try {
    return {.loader = open_first(opencl_loaders())};
  } catch (const std::runtime_error& error) {
    throw DeviceError(Reason::kMissing, fmt::format("the OpenCL loader is missing ({})", error.what()));
  }
}

class OpenClDriver final : public Driver {
 public:
  std::string name() const override { return kName; }

  std::vector<DeviceInfo> devices() const override {
    const DriverCall call;
    std::vector<DeviceInfo> infos;
    for (const PhysicalDevice& device : load()) infos.push_back(device.info);
    return infos;
  }

  std::shared_ptr<Device> open(int device_id, const DeviceOptions& options) override {
    const DriverCall call(DriverCall::Kind::kSetUp);
    if (device_id < 0 || device_id >= std::ssize(load())) {
      throw DeviceError(Reason::kMissing, fmt::format("there is no device {}", format_uri(kName, device_id)));
    }
    PhysicalDevice physical = load()[static_cast<size_t>(device_id)];
    clash_.check(physical.info);
    physical.info.uri = format_uri(kName, device_id, options);

    OptionReader reader(kName, options);
    read_gpu_limits(reader, physical.target);
    const uint64_t limit_bytes = reader.number("max_memory_bytes", 0, UINT64_MAX).value_or(UINT64_MAX);
    reader.finish();
    return open_device(std::move(physical), limit_bytes);
  }

 private:
  /// Loads OpenCL on the first call, and remembers how that went.
  const std::vector<PhysicalDevice>& load() const {
    const std::scoped_lock lock(mutex_);
    if (devices_.empty() && !failure_) {
      const DriverCall call(DriverCall::Kind::kSetUp);
      try {
        devices_ = clash_.watch([] { return find_devices(open_loader()); });
      } catch (const DeviceError& error) {
        failure_ = error.what();
      }
    }
    if (failure_) throw DeviceError(Reason::kMissing, *failure_);
    return devices_;
  }

  mutable std::mutex mutex_;
  mutable std::vector<PhysicalDevice> devices_;
  mutable std::optional<std::string> failure_;
  mutable LlvmClash clash_;
};

}  // namespace

std::shared_ptr<Driver> create_driver() { return std::make_shared<OpenClDriver>(); }

}  // namespace pumice::hal::opencl
