// The driver for Vulkan devices: loading it, and reading a device's options.
#include "hal/vulkan/driver.hpp"

#include <mutex>
#include <optional>

#include "base/check.hpp"
#include "base/system.hpp"
#include "hal/llvm_clash.hpp"
#include "hal/loaders.hpp"
#include "hal/options.hpp"
#include "hal/process_gate.hpp"
#include "hal/uri.hpp"
#include "hal/vulkan/device.hpp"

namespace pumice::hal::vulkan {
namespace {

using Reason = DeviceError::Reason;

constexpr const char* kName = "vulkan";

PFN_vkGetInstanceProcAddr open_loader() {
  try {
    return open_first(vulkan_loaders()).function<PFN_vkGetInstanceProcAddr>("vkGetInstanceProcAddr");
  } catch (const std::runtime_error& error) {
    const char* advice = os::kSystem == os::System::kMacos ? "; `brew install molten-vk` installs a driver" : "";
    throw DeviceError(Reason::kMissing, fmt::format("the Vulkan loader is missing ({}){}", error.what(), advice));
  }
}

/// Options only ever take away from what a device can do.
void restrict_target(Target& target, OptionReader& options) {
  if (!options.flag("cooperative_matrix", true)) target.fragment.reset();
  if (!options.flag("fast_upload", true)) target.fast_upload_memory = false;
  if (!options.flag("fast_readback", true)) target.fast_readback_memory = false;
  read_gpu_limits(options, target);
  if (!options.flag("bf16_matrix", true) || !target.fragment) target.has_bf16_fragments = false;
  if (!options.flag("int8_matrix", true) || !target.fragment) target.byte_fragment.reset();
}

class VulkanDriver final : public Driver {
 public:
  explicit VulkanDriver(PFN_vkGetInstanceProcAddr loader) : loader_(loader) {}

  std::string name() const override { return kName; }

  std::vector<DeviceInfo> devices() const override {
    const DriverCall call;
    const std::scoped_lock lock(mutex_);
    std::vector<DeviceInfo> infos;
    for (const PhysicalDevice& device : plain_devices()) infos.push_back(device.info);
    return infos;
  }

  std::shared_ptr<Device> open(int device_id, const DeviceOptions& options) override {
    const DriverCall call(DriverCall::Kind::kSetUp);
    const std::scoped_lock lock(mutex_);
    if (device_id < 0 || static_cast<size_t>(device_id) >= plain_devices().size()) {
      throw DeviceError(Reason::kMissing, fmt::format("there is no device {}", format_uri(kName, device_id)));
    }
    PhysicalDevice physical = plain_devices()[static_cast<size_t>(device_id)];
    clash_.check(physical.info);
    Capabilities capabilities = query_capabilities(physical);

    OptionReader reader(kName, options);
    restrict_target(capabilities.target, reader);
    const uint64_t limit_bytes = reader.number("max_memory_bytes", 0, UINT64_MAX).value_or(UINT64_MAX);
    const bool validate = reader.flag("validate", false) || os::environment_variable("PUMICE_VULKAN_VALIDATE") == "1";
    reader.finish();

    if (validate) {
      physical = validated_twin(physical.info);
      capabilities.target.dots.halves = false;  // a layer that is older than the extension reports its use as an error
    }
    physical.info.device_id = device_id;
    physical.info.uri = format_uri(kName, device_id, options);
    return open_device(physical, capabilities, limit_bytes);
  }

 private:
  /// Loads Vulkan on the first call, and remembers how that went.
  const std::vector<PhysicalDevice>& plain_devices() const {
    if (plain_.empty() && !failure_) {
      const DriverCall call(DriverCall::Kind::kSetUp);
      try {
        if (loader_ == nullptr) loader_ = open_loader();
        plain_ = clash_.watch([&] { return create_instance(loader_, false); });
      } catch (const DeviceError& error) {
        failure_ = error.what();
      }
    }
    if (failure_) throw DeviceError(Reason::kMissing, *failure_);
    return plain_;
  }

  /// Layers belong to an instance, so the validated devices have a second one.
  const PhysicalDevice& validated_twin(const DeviceInfo& info) {
    if (validated_.empty()) validated_ = create_instance(loader_, true);
    // Two drivers for one GPU give it the same UUID, so the position counts too.
    const auto position = static_cast<size_t>(info.device_id);
    if (position < validated_.size() && validated_[position].info.uuid == info.uuid) return validated_[position];
    throw DeviceError(Reason::kMissing, fmt::format("{} is not listed under the validation layer", info.uri));
  }

  mutable std::mutex mutex_;
  mutable PFN_vkGetInstanceProcAddr loader_;
  mutable std::vector<PhysicalDevice> plain_;
  mutable std::optional<std::string> failure_;
  mutable LlvmClash clash_;
  std::vector<PhysicalDevice> validated_;
};

}  // namespace

std::shared_ptr<Driver> create_driver() { return create_driver_over(nullptr); }

std::shared_ptr<Driver> create_driver_over(LoaderEntry entry) {
  return std::make_shared<VulkanDriver>(reinterpret_cast<PFN_vkGetInstanceProcAddr>(entry));
}

}  // namespace pumice::hal::vulkan
