// The part of Vulkan that Pumice calls, looked up at run time.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include <cstdint>
#include <string>
#include <vector>

namespace pumice::hal::vulkan {

/// A function's address, which converts to the function's type.
struct Symbol {
  PFN_vkVoidFunction address;

  template <typename FunctionPointer>
  operator FunctionPointer() const {
    return reinterpret_cast<FunctionPointer>(address);
  }
};

/// An instance and its functions. Those of extensions may be null.
struct InstanceApi {
  PFN_vkGetInstanceProcAddr lookup = nullptr;
  VkInstance instance = VK_NULL_HANDLE;

  Symbol find(const char* name) const { return {lookup(instance, name)}; }

  PFN_vkEnumeratePhysicalDevices enumerate_devices = find("vkEnumeratePhysicalDevices");
  PFN_vkEnumerateDeviceExtensionProperties enumerate_extensions = find("vkEnumerateDeviceExtensionProperties");
  PFN_vkGetPhysicalDeviceProperties get_basic_properties = find("vkGetPhysicalDeviceProperties");
  PFN_vkGetPhysicalDeviceProperties2 get_properties = find("vkGetPhysicalDeviceProperties2");
  PFN_vkGetPhysicalDeviceFeatures2 get_features = find("vkGetPhysicalDeviceFeatures2");
  PFN_vkGetPhysicalDeviceMemoryProperties2 get_memory_properties = find("vkGetPhysicalDeviceMemoryProperties2");
  PFN_vkGetPhysicalDeviceQueueFamilyProperties get_queue_families = find("vkGetPhysicalDeviceQueueFamilyProperties");
  PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR get_cooperative_matrices =
      find("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
  PFN_vkCreateDebugUtilsMessengerEXT create_messenger = find("vkCreateDebugUtilsMessengerEXT");
  PFN_vkCreateDevice create_device = find("vkCreateDevice");
  PFN_vkGetDeviceProcAddr device_lookup = find("vkGetDeviceProcAddr");
};

/// A device and its functions. Those of extensions may be null.
struct DeviceApi {
  PFN_vkGetDeviceProcAddr lookup = nullptr;
  VkDevice device = VK_NULL_HANDLE;

  Symbol find(const char* name) const { return {lookup(device, name)}; }

  PFN_vkDestroyDevice destroy_device = find("vkDestroyDevice");

  PFN_vkGetDeviceQueue get_queue = find("vkGetDeviceQueue");
  PFN_vkQueueSubmit queue_submit = find("vkQueueSubmit");
  PFN_vkQueueWaitIdle queue_wait_idle = find("vkQueueWaitIdle");
  PFN_vkCreateFence create_fence = find("vkCreateFence");
  PFN_vkDestroyFence destroy_fence = find("vkDestroyFence");
  PFN_vkResetFences reset_fences = find("vkResetFences");
  PFN_vkGetFenceStatus get_fence_status = find("vkGetFenceStatus");
  PFN_vkWaitForFences wait_for_fences = find("vkWaitForFences");

  PFN_vkCreateShaderModule create_shader_module = find("vkCreateShaderModule");
  PFN_vkDestroyShaderModule destroy_shader_module = find("vkDestroyShaderModule");
  PFN_vkCreateDescriptorSetLayout create_set_layout = find("vkCreateDescriptorSetLayout");
  PFN_vkDestroyDescriptorSetLayout destroy_set_layout = find("vkDestroyDescriptorSetLayout");
  PFN_vkCreatePipelineLayout create_pipeline_layout = find("vkCreatePipelineLayout");
  PFN_vkDestroyPipelineLayout destroy_pipeline_layout = find("vkDestroyPipelineLayout");
  PFN_vkCreatePipelineCache create_pipeline_cache = find("vkCreatePipelineCache");
  PFN_vkDestroyPipelineCache destroy_pipeline_cache = find("vkDestroyPipelineCache");
  PFN_vkGetPipelineCacheData get_pipeline_cache_data = find("vkGetPipelineCacheData");
  PFN_vkCreateComputePipelines create_pipelines = find("vkCreateComputePipelines");
  PFN_vkDestroyPipeline destroy_pipeline = find("vkDestroyPipeline");
  PFN_vkGetPipelineExecutablePropertiesKHR get_executables = find("vkGetPipelineExecutablePropertiesKHR");
  PFN_vkGetPipelineExecutableStatisticsKHR get_statistics = find("vkGetPipelineExecutableStatisticsKHR");

  PFN_vkCreateDescriptorPool create_descriptor_pool = find("vkCreateDescriptorPool");
  PFN_vkDestroyDescriptorPool destroy_descriptor_pool = find("vkDestroyDescriptorPool");
  PFN_vkAllocateDescriptorSets allocate_sets = find("vkAllocateDescriptorSets");
  PFN_vkUpdateDescriptorSets update_sets = find("vkUpdateDescriptorSets");
  PFN_vkCreateQueryPool create_query_pool = find("vkCreateQueryPool");
  PFN_vkDestroyQueryPool destroy_query_pool = find("vkDestroyQueryPool");
  PFN_vkGetQueryPoolResults get_query_results = find("vkGetQueryPoolResults");

  PFN_vkCreateCommandPool create_command_pool = find("vkCreateCommandPool");
  PFN_vkDestroyCommandPool destroy_command_pool = find("vkDestroyCommandPool");
  PFN_vkResetCommandPool reset_command_pool = find("vkResetCommandPool");
  PFN_vkAllocateCommandBuffers allocate_command_buffers = find("vkAllocateCommandBuffers");
  PFN_vkBeginCommandBuffer begin_command_buffer = find("vkBeginCommandBuffer");
  PFN_vkEndCommandBuffer end_command_buffer = find("vkEndCommandBuffer");
  PFN_vkCmdBindPipeline bind_pipeline = find("vkCmdBindPipeline");
  PFN_vkCmdBindDescriptorSets bind_sets = find("vkCmdBindDescriptorSets");
  PFN_vkCmdDispatch dispatch = find("vkCmdDispatch");
  PFN_vkCmdPushConstants push_constants = find("vkCmdPushConstants");
  PFN_vkCmdCopyBuffer copy_buffer = find("vkCmdCopyBuffer");
  PFN_vkCmdPipelineBarrier pipeline_barrier = find("vkCmdPipelineBarrier");
  PFN_vkCmdResetQueryPool reset_queries = find("vkCmdResetQueryPool");
  PFN_vkCmdWriteTimestamp write_timestamp = find("vkCmdWriteTimestamp");
};

/// Runs a `query(count, items)` twice, as Vulkan's enumerations want. A failure gives no items.
template <typename Item, typename Query>
std::vector<Item> enumerate(const Query& query, const Item& blank = {}) {
  uint32_t count = 0;
  if (query(&count, nullptr) < VK_SUCCESS || count == 0) return {};
  std::vector<Item> items(count, blank);
  if (query(&count, items.data()) < VK_SUCCESS) return {};
  items.resize(count);
  return items;
}

/// Puts `link` on the chain of structures that extend `head`.
template <typename Head, typename Link>
void extend(Head& head, Link& link) {
  link.pNext = head.pNext;
  head.pNext = &link;
}

std::string describe(VkResult result);

/// Whether the call failed for want of some resource, and left the device as it was.
bool is_out_of_memory(VkResult result);

}  // namespace pumice::hal::vulkan
