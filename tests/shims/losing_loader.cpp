// A Vulkan loader for PUMICE_VULKAN_LOADER. It is the real one, but a submit loses the device while LOSE_DEVICE is set.
#include <dlfcn.h>
#include <vulkan/vulkan_core.h>

#include <cstdlib>
#include <string_view>

namespace {

PFN_vkGetDeviceProcAddr real_lookup = nullptr;
PFN_vkQueueSubmit real_submit = nullptr;

VkResult submit(VkQueue queue, uint32_t count, const VkSubmitInfo* submits, VkFence fence) {
  return std::getenv("LOSE_DEVICE") != nullptr ? VK_ERROR_DEVICE_LOST : real_submit(queue, count, submits, fence);
}

template <typename Function>
PFN_vkVoidFunction replace(PFN_vkVoidFunction found, Function& real, Function own) {
  real = reinterpret_cast<Function>(found);
  return reinterpret_cast<PFN_vkVoidFunction>(own);
}

PFN_vkVoidFunction lookup(VkDevice device, const char* name) {
  const PFN_vkVoidFunction found = real_lookup(device, name);
  return name == std::string_view("vkQueueSubmit") ? replace(found, real_submit, submit) : found;
}

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
[[gnu::visibility("default")]] PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char* name) {
  static void* const kReal = dlsym(dlopen("libvulkan.so.1", RTLD_NOW), "vkGetInstanceProcAddr");
  const PFN_vkVoidFunction found = reinterpret_cast<PFN_vkGetInstanceProcAddr>(kReal)(instance, name);
  return name == std::string_view("vkGetDeviceProcAddr") ? replace(found, real_lookup, lookup) : found;
}
