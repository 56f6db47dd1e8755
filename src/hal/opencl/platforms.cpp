// The devices of all OpenCL platforms that Pumice can use, and what each can do.
#include "hal/opencl/platforms.hpp"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "hal/uri.hpp"
#include "pumice/errors.hpp"

namespace pumice::hal::opencl {
namespace {

constexpr cl_device_info kDeviceUuid = 0x106A;  // of cl_khr_device_uuid

// Drivers report more for the device, but promise no more than this to a kernel that is short of registers.
constexpr size_t kMostGroupThreads = 256;
// Workgroups that took more local memory would let too few others run beside them.
constexpr cl_ulong kMostSharedBytes = 48 << 10;
// NVIDIA's compiler keeps a few bytes of local memory for itself.
constexpr cl_ulong kSharedBytesReserved = 64;
// OpenCL has no query for the workgroups along an axis. This is the limit of the hardware that has one.
constexpr uint32_t kMostGroups = 65535;

/// Runs a `query(capacity, items, count)` twice, as OpenCL's lists want. A failure gives no items.
template <typename Item, typename Count, typename Query>
std::vector<Item> enumerate(const Query& query) {
  Count count = 0;
  if (query(0, nullptr, &count) != CL_SUCCESS || count == 0) return {};
  std::vector<Item> items(count);
  if (query(count, items.data(), nullptr) != CL_SUCCESS) return {};
  return items;
}

/// Zero if the device does not say.
template <typename Value>
Value property(const PhysicalDevice& device, cl_device_info name) {
  Value value{};
  return device.api.get_device_info(device.handle, name, sizeof value, &value, nullptr) == CL_SUCCESS ? value : Value{};
}

std::string text(const PhysicalDevice& device, cl_device_info name) {
  const std::vector<char> letters = enumerate<char, size_t>([&](size_t capacity, char* items, size_t* count) {
    return device.api.get_device_info(device.handle, name, capacity, items, count);
  });
  return {letters.begin(), std::ranges::find(letters, '\0')};
}

bool has_extension(const PhysicalDevice& device, const std::string& name) {
  return (" " + text(device, CL_DEVICE_EXTENSIONS) + " ").find(" " + name + " ") != std::string::npos;
}

// The embedded profile may lack 64-bit integers, infinities and rounding to nearest.
bool is_usable(const PhysicalDevice& device) {
  const auto is = [&](cl_device_info name) { return property<cl_bool>(device, name) != CL_FALSE; };
  return text(device, CL_DEVICE_OPENCL_C_VERSION) >= "OpenCL C 1.2" &&
         text(device, CL_DEVICE_PROFILE) == "FULL_PROFILE" && is(CL_DEVICE_AVAILABLE) &&
         is(CL_DEVICE_COMPILER_AVAILABLE) && is(CL_DEVICE_ENDIAN_LITTLE);
}

std::string type_of(const PhysicalDevice& device) {
  if ((property<cl_device_type>(device, CL_DEVICE_TYPE) & CL_DEVICE_TYPE_CPU) != 0) return "software";
  return property<cl_bool>(device, CL_DEVICE_HOST_UNIFIED_MEMORY) != CL_FALSE ? "integrated" : "discrete";
}

DeviceInfo info_of(const PhysicalDevice& device) {
  const bool has_uuid = has_extension(device, "cl_khr_device_uuid");
  return {.name = text(device, CL_DEVICE_NAME),
          .type = type_of(device),
          .vendor = text(device, CL_DEVICE_VENDOR),
          .memory_bytes = property<cl_ulong>(device, CL_DEVICE_GLOBAL_MEM_SIZE),
          .uuid = has_uuid ? format_uuid(property<std::array<uint8_t, 16>>(device, kDeviceUuid)) : "",
          .driver_version = text(device, CL_DEVICE_VERSION) + " " + text(device, CL_DRIVER_VERSION)};
}

Target target_of(const PhysicalDevice& device) {
  const auto largest = property<cl_ulong>(device, CL_DEVICE_MAX_MEM_ALLOC_SIZE);
  const size_t bindings = property<size_t>(device, CL_DEVICE_MAX_PARAMETER_SIZE) / (sizeof(cl_mem) + sizeof(cl_ulong));
  const size_t threads = std::min(kMostGroupThreads, property<size_t>(device, CL_DEVICE_MAX_WORK_GROUP_SIZE));
  const cl_ulong shared = std::min(kMostSharedBytes, property<cl_ulong>(device, CL_DEVICE_LOCAL_MEM_SIZE));
  return {.kind = Target::Kind::kOpenCl,
          .cores = static_cast<int>(std::max(property<cl_uint>(device, CL_DEVICE_MAX_COMPUTE_UNITS), 1U)),
          .max_binding_bytes = std::min(largest, cl_ulong{1} << 31),  // kernels index with signed 32 bits
          .max_buffer_bytes = largest,
          .binding_alignment = 128,  // a GPU's cache line; kernels themselves need only 16
          .max_bindings = static_cast<int>(std::min<size_t>(bindings, 64)),
          .fast_upload_memory = true,  // kernels read the device's own copy of it
          .max_workgroup_threads = static_cast<int>(threads),
          .shared_memory_bytes = static_cast<int>(shared - kSharedBytesReserved),
          .max_workgroups = {kMostGroups, kMostGroups, kMostGroups},
          .storage_8bit = true,
          .storage_16bit = true,
          .int64 = true,
          .float64 = has_extension(device, "cl_khr_fp64"),
          .packs_halves_to_nearest = true,
          .preserves_nan = true,
          .multiply_add = MultiplyAdd::kFused};
}

}  // namespace

std::vector<PhysicalDevice> find_devices(const Api& api) {
  const auto platforms = enumerate<cl_platform_id, cl_uint>(api.get_platforms);
  if (platforms.empty()) throw DeviceError(DeviceError::Reason::kMissing, "the OpenCL loader found no driver");
  note_driver_loaded();

  std::vector<PhysicalDevice> usable;
  for (cl_platform_id platform : platforms) {
    const auto handles = enumerate<cl_device_id, cl_uint>([&](cl_uint capacity, cl_device_id* items, cl_uint* count) {
      return api.get_devices(platform, CL_DEVICE_TYPE_GPU | CL_DEVICE_TYPE_CPU, capacity, items, count);
    });
    for (cl_device_id handle : handles) {
      PhysicalDevice device{.api = api, .platform = platform, .handle = handle};
      if (!is_usable(device)) continue;
      device.info = info_of(device);
      device.target = target_of(device);
      device.target.is_emulated = device.info.type == "software";
      device.target.has_fragile_barriers = device.target.is_emulated;
      usable.push_back(std::move(device));
    }
  }
  if (usable.empty()) {
    throw DeviceError(DeviceError::Reason::kMissing, "OpenCL has no device with the full profile of version 1.2");
  }

  std::vector<PhysicalDevice> ordered;
  for (const std::string_view type : {"discrete", "integrated", "software"}) {
    for (const PhysicalDevice& device : usable) {
      if (device.info.type != type) continue;
      DeviceInfo& info = ordered.emplace_back(device).info;
      info.device_id = static_cast<int>(ordered.size() - 1);
      info.uri = format_uri("opencl", info.device_id);
    }
  }
  return ordered;
}

}  // namespace pumice::hal::opencl
