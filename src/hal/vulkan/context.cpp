// An open VkDevice, which everything made from it shares, and its health.
#include "hal/vulkan/context.hpp"

#include "base/check.hpp"

namespace pumice::hal::vulkan {

Context::Context(PhysicalDevice physical, const Capabilities& capabilities)
    : physical_(std::move(physical)), capabilities_(capabilities), api_(create_device(physical_, capabilities)) {}

Context::~Context() {
  if (const DriverRelease release; release) api_.destroy_device(device(), nullptr);
}

void Context::require_not_lost() const {
  if (is_lost()) fail_lost(describe(loss_));
}

void Context::fail_lost(std::string_view details) const {
  throw DeviceError(DeviceError::Reason::kLost,
                    fmt::format("{} ({}) was lost ({}), and its models and arrays with it; get the device again and "
                                "reload them",
                                physical_.info.uri, physical_.info.name, details));
}

void Context::note(VkResult result) {
  if (result >= VK_SUCCESS || is_out_of_memory(result)) return;
  VkResult healthy = VK_SUCCESS;
  loss_.compare_exchange_strong(healthy, result);
}

void Context::check(VkResult result, std::string_view action) {
  if (result >= VK_SUCCESS) return;
  note(result);
  if (is_lost()) fail_lost(fmt::format("could not {}: {}", action, describe(result)));
  fail_out_of_memory(fmt::format("could not {} ({})", action, describe(result)));
}

void Context::fail_out_of_memory(std::string_view details) const {
  throw DeviceError(DeviceError::Reason::kOutOfMemory,
                    fmt::format("{} ({}) is out of memory: {}", physical_.info.uri, physical_.info.name, details));
}

}  // namespace pumice::hal::vulkan
