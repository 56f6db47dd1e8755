// A Vulkan loader for PUMICE_VULKAN_LOADER. It is the real one, but a submit loses the device while LOSE_DEVICE is set,
// and shaders get wrong the instruction that MISCOMPILE names.
#include <dlfcn.h>
#include <vulkan/vulkan_core.h>

#include <cstdlib>
#include <span>
#include <string_view>
#include <vector>

namespace {

// SPIR-V's opcodes.
constexpr uint32_t kCopyObject = 83;
constexpr uint32_t kShuffleXor = 346;
constexpr uint32_t kSignedDot = 4450;
constexpr uint32_t kMixedDot = 4452;
constexpr uint32_t kMatrixMultiplyAdd = 4459;
constexpr size_t kHeaderWords = 5;

PFN_vkGetDeviceProcAddr real_lookup = nullptr;
PFN_vkQueueSubmit real_submit = nullptr;
PFN_vkCreateShaderModule real_create = nullptr;

VkResult submit(VkQueue queue, uint32_t count, const VkSubmitInfo* submits, VkFence fence) {
  return std::getenv("LOSE_DEVICE") != nullptr ? VK_ERROR_DEVICE_LOST : real_submit(queue, count, submits, fence);
}

std::vector<uint32_t> miscompile(std::span<const uint32_t> words, std::string_view fault) {
  const uint32_t opcode = words[0] & 0xFFFF;
  const auto result_is = [&](size_t word) {
    return std::vector{4 << 16 | kCopyObject, words[1], words[2], words[word]};
  };
  if (fault == "shuffles" && opcode == kShuffleXor) return result_is(4);         // the lane's own value
  if (fault == "matrices" && opcode == kMatrixMultiplyAdd) return result_is(5);  // the sum so far
  std::vector<uint32_t> copy(words.begin(), words.end());
  if (fault == "mixed dots" && opcode == kMixedDot) copy[0] += kSignedDot - kMixedDot;
  return copy;
}

VkResult create(VkDevice device, const VkShaderModuleCreateInfo* info, const VkAllocationCallbacks* allocator,
                VkShaderModule* shader) {
  const char* fault = std::getenv("MISCOMPILE");
  const std::span<const uint32_t> code(info->pCode, info->codeSize / sizeof(uint32_t));
  std::vector<uint32_t> changed(code.begin(), code.begin() + kHeaderWords);
  for (size_t at = kHeaderWords; at < code.size(); at += code[at] >> 16) {
    const std::vector<uint32_t> words = miscompile(code.subspan(at, code[at] >> 16), fault != nullptr ? fault : "");
    changed.insert(changed.end(), words.begin(), words.end());
  }
  VkShaderModuleCreateInfo own = *info;
  own.codeSize = changed.size() * sizeof(uint32_t);
  own.pCode = changed.data();
  return real_create(device, &own, allocator, shader);
}

template <typename Function>
PFN_vkVoidFunction replace(PFN_vkVoidFunction found, Function& real, Function own) {
  real = reinterpret_cast<Function>(found);
  return reinterpret_cast<PFN_vkVoidFunction>(own);
}

PFN_vkVoidFunction lookup(VkDevice device, const char* name) {
  const PFN_vkVoidFunction found = real_lookup(device, name);
  if (name == std::string_view("vkCreateShaderModule")) return replace(found, real_create, create);
  return name == std::string_view("vkQueueSubmit") ? replace(found, real_submit, submit) : found;
}

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
[[gnu::visibility("default")]] PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char* name) {
  static void* const kReal = dlsym(dlopen("libvulkan.so.1", RTLD_NOW), "vkGetInstanceProcAddr");
  const PFN_vkVoidFunction found = reinterpret_cast<PFN_vkGetInstanceProcAddr>(kReal)(instance, name);
  return name == std::string_view("vkGetDeviceProcAddr") ? replace(found, real_lookup, lookup) : found;
}
