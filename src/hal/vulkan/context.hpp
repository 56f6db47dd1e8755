// An open VkDevice, which everything made from it shares, and its health.
//
// Code in this folder passes the process gate in `Device`'s and `Fence`'s methods and in destructors. All else
// assumes that its caller has.
#pragma once

#include <atomic>
#include <string_view>
#include <utility>

#include "hal/process_gate.hpp"
#include "hal/vulkan/capabilities.hpp"

namespace pumice::hal::vulkan {

/// Owns an object of a device. Whoever holds it must also keep the context alive.
template <typename Handle>
class Owned {
 public:
  using Destroy = void(VKAPI_PTR*)(VkDevice, Handle, const VkAllocationCallbacks*);

  Owned() = default;
  Owned(VkDevice device, Handle handle, Destroy destroy) : device_(device), handle_(handle), destroy_(destroy) {}
  Owned(Owned&& other) noexcept { *this = std::move(other); }
  Owned& operator=(Owned&& other) noexcept {
    std::swap(device_, other.device_);
    std::swap(handle_, other.handle_);
    std::swap(destroy_, other.destroy_);
    return *this;
  }
  ~Owned() {
    if (handle_ == VK_NULL_HANDLE) return;
    if (const DriverRelease release; release) destroy_(device_, handle_, nullptr);
  }

  Handle get() const { return handle_; }

 private:
  VkDevice device_ = VK_NULL_HANDLE;
  Handle handle_ = VK_NULL_HANDLE;
  Destroy destroy_ = nullptr;
};

class Context {
 public:
  Context(PhysicalDevice physical, const Capabilities& capabilities);
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  const PhysicalDevice& physical() const { return physical_; }
  const Capabilities& capabilities() const { return capabilities_; }
  const Target& target() const { return capabilities_.target; }
  const DeviceApi& api() const { return api_; }
  VkDevice device() const { return api_.device; }

  bool is_lost() const { return loss_ != VK_SUCCESS; }
  void require_not_lost() const;

  /// Takes any failure but a want of memory to mean that the device is lost.
  void note(VkResult result);
  /// Notes `result`, and throws DeviceError if it is a failure. `action` completes "could not ...".
  void check(VkResult result, std::string_view action);
  [[noreturn]] void fail_out_of_memory(std::string_view details) const;

  template <typename Info, typename Handle>
  Owned<Handle> create(VkResult(VKAPI_PTR* make)(VkDevice, const Info*, const VkAllocationCallbacks*, Handle*),
                       typename Owned<Handle>::Destroy destroy, const Info& info, std::string_view action) {
    Handle handle = VK_NULL_HANDLE;
    check(make(device(), &info, nullptr, &handle), action);
    return {device(), handle, destroy};
  }

 private:
  [[noreturn]] void fail_lost(std::string_view details) const;

  PhysicalDevice physical_;
  Capabilities capabilities_;
  DeviceApi api_;
  std::atomic<VkResult> loss_ = VK_SUCCESS;
};

}  // namespace pumice::hal::vulkan
