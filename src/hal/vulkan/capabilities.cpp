// What a physical device can do, and opening it with that switched on.
#include "hal/vulkan/capabilities.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <tuple>

#include "base/check.hpp"
#include "base/parallel.hpp"
#include "hal/vendors.hpp"
#include "hal/vulkan/quirks.hpp"

namespace pumice::hal::vulkan {
namespace {

constexpr uint32_t kNeverCore = UINT32_MAX;
constexpr uint32_t kMostBindings = 64;  // more than any kernel gains from
constexpr uint64_t kCacheLineBytes = 64;

// VK_VALVE_shader_mixed_float_dot_product is newer than the Vulkan headers that are packaged.
struct MixedFloatDotFeatures {
  static constexpr const char* kExtension = "VK_VALVE_shader_mixed_float_dot_product";

  // NOLINTBEGIN(readability-identifier-naming, clang-analyzer-optin.core.EnumCastOutOfRange)
  VkStructureType sType = static_cast<VkStructureType>(1000673000);
  void* pNext = nullptr;
  // NOLINTEND(readability-identifier-naming, clang-analyzer-optin.core.EnumCastOutOfRange)
  VkBool32 f16_into_f32 = VK_FALSE;
  std::array<VkBool32, 3> others = {};
};

class Extensions {
 public:
  explicit Extensions(const PhysicalDevice& device)
      : listed_(enumerate<VkExtensionProperties>([&](uint32_t* count, auto items) {
          return device.api.enumerate_extensions(device.handle, nullptr, count, items);
        })) {
    VkPhysicalDeviceProperties properties;
    device.api.get_basic_properties(device.handle, &properties);
    version_ = properties.apiVersion;
  }

  /// Whether the device has an extension, either by name or as part of the version that took it in.
  bool has(std::string_view name, uint32_t core_since = kNeverCore) const {
    return version_ >= core_since ||
           std::ranges::any_of(listed_, [&](const VkExtensionProperties& one) { return name == one.extensionName; });
  }

 private:
  std::vector<VkExtensionProperties> listed_;
  uint32_t version_ = 0;
};

/// A device's properties. The structures that it does not know stay zero. It points into itself.
struct Properties {
  Properties(const PhysicalDevice& device, const Extensions& extensions) {
    const auto ask = [&](auto& link, const char* extension, uint32_t core_since) {
      if (extensions.has(extension, core_since)) extend(core, link);
    };
    extend(core, subgroup);
    extend(core, allocation);
    ask(driver, VK_KHR_DRIVER_PROPERTIES_EXTENSION_NAME, VK_API_VERSION_1_2);
    ask(float_controls, VK_KHR_SHADER_FLOAT_CONTROLS_EXTENSION_NAME, VK_API_VERSION_1_2);
    ask(size_control, VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME, VK_API_VERSION_1_3);
    ask(buffer, VK_KHR_MAINTENANCE_4_EXTENSION_NAME, VK_API_VERSION_1_3);
    ask(dot_product, VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME, VK_API_VERSION_1_3);
    ask(cooperative_matrix, VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME, kNeverCore);
    ask(nvidia_cores, VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME, kNeverCore);
    ask(amd_cores, VK_AMD_SHADER_CORE_PROPERTIES_EXTENSION_NAME, kNeverCore);
    ask(amd_active_cores, VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME, kNeverCore);
    device.api.get_properties(device.handle, &core);
  }
  Properties(const Properties&) = delete;
  Properties& operator=(const Properties&) = delete;

  Identity identity() const {
    return {.vendor = core.properties.vendorID,
            .driver = static_cast<uint32_t>(driver.driverID),
            .smallest_subgroup = size_control.minSubgroupSize,
            .fast_mixed_sign_dot = dot_product.integerDotProduct4x8BitPackedMixedSignednessAccelerated == VK_TRUE};
  }

  GpuIdentity gpu() const {
    return {.vendor = core.properties.vendorID,
            .name = core.properties.deviceName,
            .smallest_subgroup = static_cast<int>(size_control.minSubgroupSize),
            .fast_mixed_sign_dot = identity().fast_mixed_sign_dot,
            .is_discrete = core.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU};
  }

  VkPhysicalDeviceProperties2 core{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
  VkPhysicalDeviceSubgroupProperties subgroup{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_PROPERTIES};
  VkPhysicalDeviceMaintenance3Properties allocation{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_3_PROPERTIES};
  VkPhysicalDeviceMaintenance4Properties buffer{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_4_PROPERTIES};
  // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): the driver fills it in
  VkPhysicalDeviceDriverProperties driver{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_DRIVER_PROPERTIES};
  VkPhysicalDeviceFloatControlsProperties float_controls{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FLOAT_CONTROLS_PROPERTIES};
  VkPhysicalDeviceSubgroupSizeControlProperties size_control{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES};
  VkPhysicalDeviceShaderIntegerDotProductProperties dot_product{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_PROPERTIES};
  VkPhysicalDeviceCooperativeMatrixPropertiesKHR cooperative_matrix{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_PROPERTIES_KHR};
  VkPhysicalDeviceShaderSMBuiltinsPropertiesNV nvidia_cores{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV};
  VkPhysicalDeviceShaderCorePropertiesAMD amd_cores{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_AMD};
  VkPhysicalDeviceShaderCoreProperties2AMD amd_active_cores{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD};
};

/// The features that Pumice uses and the device has, ready to be enabled. It points into itself.
struct Features {
  Features(const PhysicalDevice& device, const Extensions& extensions, bool wants_half_dots = true) {
    const auto enable = [&](const char* extension) {
      if (extensions.has(extension)) extension_names.push_back(extension);
    };
    const auto ask = [&](auto& link, const char* extension, uint32_t core_since) {
      if (extensions.has(extension, core_since)) extend(core, link);
      enable(extension);
    };
    extend(core, storage_16bit);
    ask(storage_8bit, VK_KHR_8BIT_STORAGE_EXTENSION_NAME, VK_API_VERSION_1_2);
    ask(small_types, VK_KHR_SHADER_FLOAT16_INT8_EXTENSION_NAME, VK_API_VERSION_1_2);
    ask(memory_model, VK_KHR_VULKAN_MEMORY_MODEL_EXTENSION_NAME, VK_API_VERSION_1_2);
    ask(subgroup_types, VK_KHR_SHADER_SUBGROUP_EXTENDED_TYPES_EXTENSION_NAME, VK_API_VERSION_1_2);
    ask(size_control, VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME, VK_API_VERSION_1_3);
    ask(cooperative_matrix, VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME, kNeverCore);
    ask(bfloat16, VK_KHR_SHADER_BFLOAT16_EXTENSION_NAME, kNeverCore);
    ask(integer_dot, VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME, VK_API_VERSION_1_3);
    if (wants_half_dots) ask(float_dot, MixedFloatDotFeatures::kExtension, kNeverCore);
    ask(statistics, VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME, kNeverCore);
    // Until this is on, NVIDIA's driver checks the bounds of every access, though robust access is off.
    ask(robustness, VK_EXT_PIPELINE_ROBUSTNESS_EXTENSION_NAME, kNeverCore);
    enable(VK_KHR_SHADER_FLOAT_CONTROLS_EXTENSION_NAME);
    enable(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
    enable("VK_KHR_portability_subset");  // a device that has it demands that it be enabled
    device.api.get_features(device.handle, &core);

    // The rest stays off. Robust buffer access, above all, slows every load.
    const VkPhysicalDeviceFeatures offered = core.features;
    core.features = {
        .shaderFloat64 = offered.shaderFloat64, .shaderInt64 = offered.shaderInt64, .shaderInt16 = offered.shaderInt16};
    cooperative_matrix.cooperativeMatrixRobustBufferAccess = VK_FALSE;
    memory_model.vulkanMemoryModelAvailabilityVisibilityChains = VK_FALSE;
  }
  Features(const Features&) = delete;
  Features& operator=(const Features&) = delete;

  std::vector<const char*> extension_names;
  VkPhysicalDeviceFeatures2 core{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
  VkPhysicalDevice16BitStorageFeatures storage_16bit{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_16BIT_STORAGE_FEATURES};
  VkPhysicalDevice8BitStorageFeatures storage_8bit{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_8BIT_STORAGE_FEATURES};
  VkPhysicalDeviceShaderFloat16Int8Features small_types{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_FLOAT16_INT8_FEATURES};
  VkPhysicalDeviceVulkanMemoryModelFeatures memory_model{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_MEMORY_MODEL_FEATURES};
  VkPhysicalDeviceShaderSubgroupExtendedTypesFeatures subgroup_types{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SUBGROUP_EXTENDED_TYPES_FEATURES};
  VkPhysicalDeviceSubgroupSizeControlFeatures size_control{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES};
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR cooperative_matrix{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR};
  VkPhysicalDeviceShaderIntegerDotProductFeatures integer_dot{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES};
  VkPhysicalDeviceShaderBfloat16FeaturesKHR bfloat16{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_BFLOAT16_FEATURES_KHR};
  MixedFloatDotFeatures float_dot;
  VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR statistics{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR};
  VkPhysicalDevicePipelineRobustnessFeaturesEXT robustness{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PIPELINE_ROBUSTNESS_FEATURES_EXT};
};

bool has_all(VkFlags flags, VkFlags wanted) { return (flags & wanted) == wanted; }

int count_cores(const Properties& properties) {
  const VkPhysicalDeviceShaderCorePropertiesAMD& amd = properties.amd_cores;
  for (const uint32_t reported :
       {properties.nvidia_cores.shaderSMCount, properties.amd_active_cores.activeComputeUnitCount,
        amd.shaderEngineCount * amd.shaderArraysPerEngineCount * amd.computeUnitsPerShaderArray}) {
    if (reported > 0) return static_cast<int>(reported);
  }
  if (properties.core.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU) return available_cores();
  return estimate_cores(properties.gpu());
}

bool shares_host_memory(const PhysicalDevice& device) {
  return device.info.type == "integrated" || device.info.type == "software";
}

/// A card without a resizable BAR lets the host map only a window of 256 MiB, which its driver needs too.
bool has_fast_upload_memory(const PhysicalDevice& device) {
  if (shares_host_memory(device)) return true;
  constexpr VkMemoryPropertyFlags kWanted =
      VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT | VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  for (uint32_t index = 0; index < device.memory.memoryTypeCount; ++index) {
    const VkMemoryType& type = device.memory.memoryTypes[index];
    const uint64_t heap_bytes = device.memory.memoryHeaps[type.heapIndex].size;
    if (has_all(type.propertyFlags, kWanted) && heap_bytes >= device.info.memory_bytes / 2) return true;
  }
  return false;
}

void fill_limits(Target& target, const PhysicalDevice& device, const Properties& properties) {
  const VkPhysicalDeviceLimits& limits = properties.core.properties.limits;
  target.binding_alignment = std::max(limits.minStorageBufferOffsetAlignment, kCacheLineBytes);
  const auto aligned = [&](uint64_t bytes) { return bytes - bytes % target.binding_alignment; };
  const uint64_t largest_buffer = properties.buffer.maxBufferSize > 0 ? properties.buffer.maxBufferSize : UINT64_MAX;
  target.max_buffer_bytes =
      aligned(std::min({properties.allocation.maxMemoryAllocationSize, largest_buffer, device.info.memory_bytes}));
  target.max_binding_bytes = aligned(std::min<uint64_t>(limits.maxStorageBufferRange, target.max_buffer_bytes));
  target.max_bindings =
      static_cast<int>(std::min({limits.maxPerStageDescriptorStorageBuffers, limits.maxPerStageResources,
                                 limits.maxDescriptorSetStorageBuffers, kMostBindings}));
  target.max_workgroup_threads =
      static_cast<int>(std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]));
  target.shared_memory_bytes = static_cast<int>(limits.maxComputeSharedMemorySize);
  std::ranges::copy(limits.maxComputeWorkGroupCount, target.max_workgroups.begin());
}

void choose_subgroups(Capabilities& result, const Properties& properties, const Features& features) {
  const VkPhysicalDeviceSubgroupSizeControlProperties& sizes = properties.size_control;
  if (!has_all(properties.subgroup.supportedStages, VK_SHADER_STAGE_COMPUTE_BIT) ||
      !has_all(properties.subgroup.supportedOperations,
               VK_SUBGROUP_FEATURE_BASIC_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT) ||
      has_quirk(properties.identity(), Quirk::kAvoidSubgroups)) {
    return;
  }
  const bool can_fill = features.size_control.computeFullSubgroups == VK_TRUE;
  const bool has_one_size = sizes.minSubgroupSize > 0 && sizes.minSubgroupSize == sizes.maxSubgroupSize;
  const bool can_choose = features.size_control.subgroupSizeControl == VK_TRUE &&
                          has_all(sizes.requiredSubgroupSizeStages, VK_SHADER_STAGE_COMPUTE_BIT);
  Target& target = result.target;
  if (has_one_size || has_quirk(properties.identity(), Quirk::kSubgroupsAreFixed)) {
    target.subgroup_size = static_cast<int>(properties.subgroup.subgroupSize);
    result.ask_full_subgroups = can_fill;
  } else if (can_choose && can_fill) {
    const uint32_t size =
        std::clamp<uint32_t>(target.architecture.subgroup_size, sizes.minSubgroupSize, sizes.maxSubgroupSize);
    target.subgroup_size = static_cast<int>(size);
    target.max_workgroup_threads = static_cast<int>(std::min(static_cast<uint64_t>(target.max_workgroup_threads),
                                                             uint64_t{size} * sizes.maxComputeWorkgroupSubgroups));
    result.ask_full_subgroups = true;
    result.ask_subgroup_size = true;
  }
}

// A GPU may offer these and only spell them out. A software device has them so that their kernels get tested.
DotProducts find_dot_products(const Properties& properties, const Features& features, bool is_emulated) {
  const auto has_bytes = [&](VkBool32 is_accelerated) {
    return features.integer_dot.shaderIntegerDotProduct == VK_TRUE && (is_accelerated == VK_TRUE || is_emulated);
  };
  return {.halves = features.float_dot.f16_into_f32 == VK_TRUE && features.small_types.shaderFloat16 == VK_TRUE,
          .signed_bytes = has_bytes(properties.dot_product.integerDotProduct4x8BitPackedSignedAccelerated),
          .mixed_bytes = has_bytes(properties.dot_product.integerDotProduct4x8BitPackedMixedSignednessAccelerated)};
}

// Without independence, what a kernel asks for f16 would hold for f32 too.
bool can_control_halves(const Properties& properties, const Features& features) {
  const VkPhysicalDeviceFloatControlsProperties& controls = properties.float_controls;
  return features.small_types.shaderFloat16 == VK_TRUE && controls.shaderRoundingModeRTEFloat16 == VK_TRUE &&
         controls.shaderDenormPreserveFloat16 == VK_TRUE && controls.shaderSignedZeroInfNanPreserveFloat16 == VK_TRUE &&
         controls.denormBehaviorIndependence != VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE;
}

bool can_use_cooperative_matrices(const Capabilities& result, const Properties& properties, const Features& features) {
  // Below SPIR-V 1.6 they are valid only in a pipeline that asks for full subgroups.
  return result.ask_full_subgroups && result.target.subgroup_size > 1 && result.target.storage_16bit &&
         features.cooperative_matrix.cooperativeMatrix == VK_TRUE && features.small_types.shaderFloat16 == VK_TRUE &&
         features.memory_model.vulkanMemoryModel == VK_TRUE &&
         has_all(properties.cooperative_matrix.cooperativeMatrixSupportedStages, VK_SHADER_STAGE_COMPUTE_BIT) &&
         !has_quirk(properties.identity(), Quirk::kAvoidCooperativeMatrices);
}

// The shapes in which the device multiplies this type, with sums in that one.
std::vector<FragmentShape> list_fragments(const PhysicalDevice& device, VkComponentTypeKHR type,
                                          VkComponentTypeKHR sum = VK_COMPONENT_TYPE_FLOAT32_KHR) {
  if (device.api.get_cooperative_matrices == nullptr) return {};
  const auto offers = enumerate<VkCooperativeMatrixPropertiesKHR>(
      [&](uint32_t* count, auto items) { return device.api.get_cooperative_matrices(device.handle, count, items); },
      {.sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR, .scope = VK_SCOPE_DEVICE_KHR});
  std::vector<FragmentShape> shapes;
  for (const VkCooperativeMatrixPropertiesKHR& offer : offers) {
    if (offer.AType == type && offer.BType == type && offer.CType == sum && offer.ResultType == sum &&
        offer.scope == VK_SCOPE_SUBGROUP_KHR && offer.saturatingAccumulation != VK_TRUE) {
      shapes.push_back({static_cast<int>(offer.MSize), static_cast<int>(offer.NSize), static_cast<int>(offer.KSize)});
    }
  }
  return shapes;
}

void choose_fragments(Target& target, const PhysicalDevice& device, const Features& features) {
  const std::vector<FragmentShape> shapes = list_fragments(device, VK_COMPONENT_TYPE_FLOAT16_KHR);
  if (shapes.empty()) return;
  const FragmentShape best = std::ranges::max(shapes, {}, [](const FragmentShape& shape) {
    return std::tuple(shape.m == 16 && shape.n == 16 && shape.k == 16, shape.m == shape.n, shape.m * shape.n * shape.k);
  });
  target.fragment = best;
  target.has_bf16_fragments = features.bfloat16.shaderBFloat16Type == VK_TRUE &&
                              features.bfloat16.shaderBFloat16CooperativeMatrix == VK_TRUE &&
                              std::ranges::count(list_fragments(device, VK_COMPONENT_TYPE_BFLOAT16_KHR), best) > 0;
  if (features.small_types.shaderInt8 != VK_TRUE) return;
  for (const FragmentShape& shape : list_fragments(device, VK_COMPONENT_TYPE_SINT8_KHR, VK_COMPONENT_TYPE_SINT32_KHR)) {
    // A fragment must start on 16 bytes of a tile, along K and along the columns.
    if (shape.m == best.m && shape.n == best.n && shape.n % 16 == 0 && shape.k % 16 == 0) target.byte_fragment = shape;
  }
}

}  // namespace

Capabilities query_capabilities(const PhysicalDevice& device) {
  const Extensions extensions(device);
  const Properties properties(device, extensions);
  const Features features(device, extensions);
  Capabilities result{
      .target = {.kind = Target::Kind::kVulkan,
                 .cores = count_cores(properties),
                 .looks_up_operands = true,
                 .fast_upload_memory = has_fast_upload_memory(device),
                 .fast_readback_memory = shares_host_memory(device),
                 .storage_8bit = features.storage_8bit.storageBuffer8BitAccess == VK_TRUE,
                 .storage_16bit = features.storage_16bit.storageBuffer16BitAccess == VK_TRUE,
                 .int64 = features.core.features.shaderInt64 == VK_TRUE,
                 .float64 = features.core.features.shaderFloat64 == VK_TRUE,
                 .preserves_nan = properties.float_controls.shaderSignedZeroInfNanPreserveFloat32 == VK_TRUE},
      .reports_memory_budget = extensions.has(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME),
      .reports_statistics = features.statistics.pipelineExecutableInfo == VK_TRUE,
      .spill_statistics = spill_statistics(properties.identity()),
      .seconds_per_tick = static_cast<double>(properties.core.properties.limits.timestampPeriod) * 1e-9};
  result.target.is_emulated = properties.core.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
  result.target.packs_halves_to_nearest = has_quirk(properties.identity(), Quirk::kPacksHalvesToNearest);
  result.target.controls_halves = !result.target.packs_halves_to_nearest && can_control_halves(properties, features);
  if (result.target.preserves_nan && properties.float_controls.shaderSignedZeroInfNanPreserveFloat64 != VK_TRUE)
    result.target.float64 = false;
  if (has_quirk(properties.identity(), Quirk::kAvoidInt64)) result.target.int64 = false;
  if (has_quirk(properties.identity(), Quirk::kLosesNans)) result.target.preserves_nan = false;
  if (has_quirk(properties.identity(), Quirk::kFusesMultiplyAdd)) result.target.multiply_add = MultiplyAdd::kFused;
  // Without float controls, NoContraction is also all that keeps a driver from folding a NaN away.
  result.target.relaxes_sums =
      result.target.preserves_nan && has_quirk(properties.identity(), Quirk::kSlowNoContraction);
  result.target.misfolds_zeros = has_quirk(properties.identity(), Quirk::kMisfoldsZeros);
  result.target.dots = find_dot_products(properties, features, result.target.is_emulated);
  result.target.architecture = recognize_architecture(properties.gpu());
  fill_limits(result.target, device, properties);
  choose_subgroups(result, properties, features);
  if (can_use_cooperative_matrices(result, properties, features)) choose_fragments(result.target, device, features);
  return result;
}

DeviceApi create_device(const PhysicalDevice& device, const Capabilities& capabilities) {
  const Features features(device, Extensions(device), capabilities.target.dots.halves);
  const float priority = 1;
  const VkDeviceQueueCreateInfo queue{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                      .queueFamilyIndex = device.queue_family,
                                      .queueCount = 1,
                                      .pQueuePriorities = &priority};
  const VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                .pNext = &features.core,
                                .queueCreateInfoCount = 1,
                                .pQueueCreateInfos = &queue,
                                .enabledExtensionCount = static_cast<uint32_t>(features.extension_names.size()),
                                .ppEnabledExtensionNames = features.extension_names.data()};
  VkDevice handle = VK_NULL_HANDLE;
  const VkResult result = device.api.create_device(device.handle, &info, nullptr, &handle);
  if (result != VK_SUCCESS) {
    throw DeviceError(is_out_of_memory(result) ? DeviceError::Reason::kOutOfMemory : DeviceError::Reason::kMissing,
                      fmt::format("{} ({}) did not open ({})", device.info.uri, device.info.name, describe(result)));
  }
  return {.lookup = device.api.device_lookup, .device = handle};
}

}  // namespace pumice::hal::vulkan
