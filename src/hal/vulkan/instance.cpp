// Vulkan instances, and the physical devices in them that Pumice can use.
#include "hal/vulkan/instance.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <utility>

#include "base/check.hpp"
#include "base/log.hpp"
#include "hal/process_gate.hpp"
#include "hal/uri.hpp"
#include "hal/vulkan/quirks.hpp"

namespace pumice::hal::vulkan {
namespace {

constexpr const char* kValidationLayer = "VK_LAYER_KHRONOS_validation";

[[noreturn]] void fail_missing(const std::string& message) {
  throw DeviceError(DeviceError::Reason::kMissing, message);
}

bool has_portability_enumeration(PFN_vkGetInstanceProcAddr loader) {
  const PFN_vkEnumerateInstanceExtensionProperties query =
      Symbol{loader(VK_NULL_HANDLE, "vkEnumerateInstanceExtensionProperties")};
  const auto extensions =
      enumerate<VkExtensionProperties>([&](uint32_t* count, auto items) { return query(nullptr, count, items); });
  return std::ranges::any_of(extensions, [](const VkExtensionProperties& extension) {
    return std::string_view(extension.extensionName) == VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME;
  });
}

VkLayerSettingEXT layer_switch(const char* name, bool on) {
  static constexpr std::array<VkBool32, 2> kValues = {VK_FALSE, VK_TRUE};
  return {.pLayerName = kValidationLayer,
          .pSettingName = name,
          .type = VK_LAYER_SETTING_TYPE_BOOL32_EXT,
          .valueCount = 1,
          .pValues = &kValues.at(on ? 1 : 0)};
}

VkInstance create_handle(PFN_vkGetInstanceProcAddr loader, bool validate) {
  if (loader(VK_NULL_HANDLE, "vkEnumerateInstanceVersion") == nullptr) {
    fail_missing("the Vulkan loader has only version 1.0, and 1.1 is needed");
  }
  // This is the highest version that may be used; devices with less are still listed.
  const VkApplicationInfo application{
      .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .pEngineName = "Pumice", .apiVersion = VK_API_VERSION_1_3};
  VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
  std::vector<const char*> extensions;
  if (has_portability_enumeration(loader)) {  // without it, MoltenVK's devices stay hidden
    extensions.push_back(VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME);
    info.flags |= VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR;
  }
  const std::array switches = {
      layer_switch("validate_sync", true),
      layer_switch("syncval_shader_accesses_heuristic", true),  // or it would not look at what dispatches touch
      layer_switch("enable_message_limit", false),              // or a fault's eleventh showing would pass unseen
      layer_switch("check_shaders_caching", false),             // or it would write to the user's cache folder
  };
  const VkLayerSettingsCreateInfoEXT settings{.sType = VK_STRUCTURE_TYPE_LAYER_SETTINGS_CREATE_INFO_EXT,
                                              .settingCount = switches.size(),
                                              .pSettings = switches.data()};
  if (validate) {
    extensions.push_back(VK_EXT_DEBUG_UTILS_EXTENSION_NAME);
    extensions.push_back(VK_EXT_LAYER_SETTINGS_EXTENSION_NAME);
    info.pNext = &settings;
    info.enabledLayerCount = 1;
    info.ppEnabledLayerNames = &kValidationLayer;
  }
  info.enabledExtensionCount = static_cast<uint32_t>(extensions.size());
  info.ppEnabledExtensionNames = extensions.data();

  const PFN_vkCreateInstance create = Symbol{loader(VK_NULL_HANDLE, "vkCreateInstance")};
  VkInstance instance = VK_NULL_HANDLE;
  const VkResult result = create(&info, nullptr, &instance);
  if (result == VK_SUCCESS) return instance;
  if (validate && (result == VK_ERROR_LAYER_NOT_PRESENT || result == VK_ERROR_EXTENSION_NOT_PRESENT)) {
    fail_missing(fmt::format("Vulkan validation was asked for, but the layer {} is missing or too old ({})",
                             kValidationLayer, describe(result)));
  }
  if (result == VK_ERROR_INCOMPATIBLE_DRIVER) fail_missing("the Vulkan loader found no driver");
  fail_missing(fmt::format("Vulkan did not start ({})", describe(result)));
}

VKAPI_ATTR VkBool32 VKAPI_CALL log_finding(VkDebugUtilsMessageSeverityFlagBitsEXT /*severity*/,
                                           VkDebugUtilsMessageTypeFlagsEXT /*types*/,
                                           const VkDebugUtilsMessengerCallbackDataEXT* finding, void* /*unused*/) {
  try {
    const char* name = finding->pMessageIdName != nullptr ? finding->pMessageIdName : "";
    log_message(LogLevel::kWarning, fmt::format("Vulkan validation: [{}] {}", name, finding->pMessage));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): nothing may unwind through the driver
  }
  return VK_FALSE;
}

void log_findings(const InstanceApi& api) {
  const VkDebugUtilsMessengerCreateInfoEXT info{.sType = VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT,
                                                .messageSeverity = VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT |
                                                                   VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
                                                .messageType = VK_DEBUG_UTILS_MESSAGE_TYPE_GENERAL_BIT_EXT |
                                                               VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT |
                                                               VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
                                                .pfnUserCallback = log_finding};
  VkDebugUtilsMessengerEXT messenger = VK_NULL_HANDLE;
  const VkResult result = api.create_messenger(api.instance, &info, nullptr, &messenger);
  if (result != VK_SUCCESS) fail_missing(fmt::format("Vulkan validation did not start ({})", describe(result)));
}

std::string type_name(VkPhysicalDeviceType type) {
  switch (type) {
    case VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU:
      return "discrete";
    case VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU:
      return "integrated";
    case VK_PHYSICAL_DEVICE_TYPE_CPU:
      return "software";
    default:
      return "virtual";
  }
}

std::string uuid_of(const PhysicalDevice& device) {
  VkPhysicalDeviceIDProperties identity{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ID_PROPERTIES};
  VkPhysicalDeviceProperties2 properties{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = &identity};
  device.api.get_properties(device.handle, &properties);
  return format_uuid(identity.deviceUUID);
}

/// Prefers a family without graphics, whose work does not hold up the desktop.
bool choose_queue_family(PhysicalDevice& device) {
  const auto families = enumerate<VkQueueFamilyProperties>([&](uint32_t* count, auto items) {
    device.api.get_queue_families(device.handle, count, items);
    return VK_SUCCESS;
  });
  int best = 0;
  for (uint32_t index = 0; index < families.size(); ++index) {
    const VkQueueFamilyProperties& family = families[index];
    if ((family.queueFlags & VK_QUEUE_COMPUTE_BIT) == 0) continue;
    const int merit =
        (family.timestampValidBits > 0 ? 3 : 1) + ((family.queueFlags & VK_QUEUE_GRAPHICS_BIT) == 0 ? 1 : 0);
    if (merit <= best) continue;
    best = merit;
    device.queue_family = index;
    device.timestamp_bits = family.timestampValidBits;
  }
  return best > 0;
}

void find_memory(PhysicalDevice& device) {
  VkPhysicalDeviceMemoryProperties2 properties{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
  device.api.get_memory_properties(device.handle, &properties);
  device.memory = properties.memoryProperties;
  for (uint32_t index = 0; index < device.memory.memoryHeapCount; ++index) {
    const VkMemoryHeap& heap = device.memory.memoryHeaps[index];
    if ((heap.flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT) == 0 || heap.size <= device.info.memory_bytes) continue;
    device.main_heap = index;
    device.info.memory_bytes = heap.size;
  }
}

std::optional<PhysicalDevice> examine(const InstanceApi& api, VkPhysicalDevice handle) {
  VkPhysicalDeviceProperties properties;
  api.get_basic_properties(handle, &properties);
  PhysicalDevice device{.api = api, .handle = handle};
  if (properties.apiVersion < VK_API_VERSION_1_1 || !choose_queue_family(device)) return std::nullopt;
  device.info = {.name = properties.deviceName,
                 .type = type_name(properties.deviceType),
                 .vendor = vendor_name(properties.vendorID),
                 .uuid = uuid_of(device),
                 .driver_version = fmt::format("Vulkan {:#x} {}", properties.driverVersion,
                                               format_uuid(properties.pipelineCacheUUID))};
  find_memory(device);
  return device;
}

}  // namespace

std::vector<PhysicalDevice> create_instance(PFN_vkGetInstanceProcAddr loader, bool validate) {
  const InstanceApi api{.lookup = loader, .instance = create_handle(loader, validate)};
  note_driver_loaded();
  const auto handles = enumerate<VkPhysicalDevice>(
      [&](uint32_t* count, auto items) { return api.enumerate_devices(api.instance, count, items); });
  if (validate) log_findings(api);  // only now, since the loader warns of each installed driver that has no device

  std::vector<PhysicalDevice> usable;
  for (VkPhysicalDevice handle : handles) {
    if (auto device = examine(api, handle)) usable.push_back(std::move(*device));
  }
  if (usable.empty()) fail_missing("Vulkan has no device with version 1.1 and a compute queue");

  std::vector<PhysicalDevice> ordered;
  for (const std::string_view type : {"discrete", "integrated", "virtual", "software"}) {
    for (PhysicalDevice& device : usable) {
      if (device.info.type != type) continue;
      device.info.device_id = static_cast<int>(ordered.size());
      device.info.uri = format_uri("vulkan", device.info.device_id);
      ordered.push_back(device);
    }
  }
  return ordered;
}

}  // namespace pumice::hal::vulkan
