// The devices of all OpenCL platforms that Pumice can use, and what each can do.
#include "hal/opencl/platforms.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>

#include "hal/uri.hpp"
#include "hal/vendors.hpp"
#include "pumice/errors.hpp"

namespace pumice::hal::opencl {
namespace {

// Queries from extensions and later versions, which not all headers have.
constexpr cl_device_info kPreferredWorkgroupMultiple = 0x1067;  // OpenCL 3.0
constexpr cl_device_info kDeviceUuid = 0x106A;                  // cl_khr_device_uuid
constexpr cl_device_info kPackedDotAcceleration = 0x1075;       // cl_khr_integer_dot_product
constexpr cl_device_info kNvidiaMajorCapability = 0x4000;       // cl_nv_device_attribute_query
constexpr cl_device_info kNvidiaMinorCapability = 0x4001;
constexpr cl_device_info kAmdWavefrontWidth = 0x4043;      // cl_amd_device_attribute_query
constexpr cl_device_info kIntelSubgroupSizes = 0x4108;     // cl_intel_required_subgroup_size
constexpr cl_device_info kIntelUnitsPerSubslice = 0x4254;  // cl_intel_device_attribute_query

/// What kPackedDotAcceleration gives.
struct DotAcceleration {
  cl_bool is_signed;
  cl_bool is_unsigned;
  cl_bool is_mixed;
  std::array<cl_bool, 3> saturating;
};

// NVIDIA's compute capabilities, times ten, from which PTX has `shfl.sync` and `dp4a`.
constexpr cl_uint kPtxShuffles = 30;
constexpr cl_uint kPtxDots = 61;
constexpr int kWarpSize = 32;
// Intel's drivers that do not say are for GPUs before Xe.
constexpr cl_uint kOlderUnitsPerSubslice = 8;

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

// A driver of OpenCL 3.0 may answer only under the name that the function has there.
GetSubgroupInfo find_subgroup_query(const PhysicalDevice& device) try {
  if (!has_extension(device, "cl_khr_subgroups")) return nullptr;
  if (device.version >= 3) return device.api.loader.function<GetSubgroupInfo>("clGetKernelSubGroupInfo");
  return reinterpret_cast<GetSubgroupInfo>(
      device.api.get_extension_function(device.platform, "clGetKernelSubGroupInfoKHR"));
} catch (const std::runtime_error&) {  // the loader is older than the driver
  return nullptr;
}

// It is 0 for other vendors.
cl_uint compute_capability(const PhysicalDevice& device) {
  if (!has_extension(device, "cl_nv_device_attribute_query")) return 0;
  return 10 * property<cl_uint>(device, kNvidiaMajorCapability) + property<cl_uint>(device, kNvidiaMinorCapability);
}

/// Those that a kernel may ask for, from the least up.
std::vector<int> required_subgroup_sizes(const PhysicalDevice& device) {
  std::vector<int> sizes;
  if (!has_extension(device, "cl_intel_required_subgroup_size")) return sizes;
  for (const size_t size : property<std::array<size_t, 8>>(device, kIntelSubgroupSizes)) {
    if (std::has_single_bit(size)) sizes.push_back(static_cast<int>(size));
  }
  std::ranges::sort(sizes);
  return sizes;
}

/// What its subgroups have unless a kernel asks otherwise, or 0.
int usual_subgroup_size(const PhysicalDevice& device) {
  return static_cast<int>(has_extension(device, "cl_amd_device_attribute_query")
                              ? property<cl_uint>(device, kAmdWavefrontWidth)
                              : property<size_t>(device, kPreferredWorkgroupMultiple));
}

void choose_dot_products(const PhysicalDevice& device, Target& target) {
  if (compute_capability(device) >= kPtxDots) {
    target.dots = {.signed_bytes = true, .mixed_bytes = true};
    target.dot_dialect = OpenClDialect::kPtx;
    return;
  }
  if (has_extension(device, "cl_khr_integer_dot_product")) {  // which a driver may only spell out
    const auto accelerated = property<DotAcceleration>(device, kPackedDotAcceleration);
    target.dots = {.signed_bytes = accelerated.is_signed != CL_FALSE, .mixed_bytes = accelerated.is_mixed != CL_FALSE};
  }
  if (!target.dots.signed_bytes && has_extension(device, "cl_arm_integer_dot_product_int8")) {
    target.dots = {.signed_bytes = true};
    target.dot_dialect = OpenClDialect::kArm;
  }
}

// Kernels only exchange values within aligned runs of lanes, so subgroups that are wider than the target says serve
// too.
void choose_shuffles(const PhysicalDevice& device, Target& target) {
  const int wanted = target.architecture.subgroup_size;
  const std::vector<int> sizes = required_subgroup_sizes(device);
  if (compute_capability(device) >= kPtxShuffles) {
    target.subgroup_size = kWarpSize;
    target.shuffle_dialect = OpenClDialect::kPtx;
  } else if (!sizes.empty() && has_extension(device, "cl_intel_subgroups")) {
    const auto wide_enough = std::ranges::lower_bound(sizes, wanted);
    target.subgroup_size = wide_enough == sizes.end() ? sizes.back() : *wide_enough;
    target.shuffle_dialect = OpenClDialect::kIntel;
  } else if (device.get_subgroup_info != nullptr && has_extension(device, "cl_khr_subgroup_shuffle")) {
    // No kernel can ask for a size here, so each is checked as it is built.
    target.subgroup_size =
        static_cast<int>(std::bit_floor<unsigned>(std::clamp(usual_subgroup_size(device), 1, wanted)));
  }
}

// Intel's compute units are its execution units, of which a core has several.
int count_cores(const PhysicalDevice& device, const GpuArchitecture& architecture) {
  const auto units = property<cl_uint>(device, CL_DEVICE_MAX_COMPUTE_UNITS);
  if (!architecture.name.starts_with("intel")) return static_cast<int>(std::max(units, 1U));
  const auto reported = property<cl_uint>(device, kIntelUnitsPerSubslice);
  return static_cast<int>(std::max(units / (reported > 0 ? reported : kOlderUnitsPerSubslice), 1U));
}

// A software device gets none of this: it has no GPU's architecture, and would only spell the instructions out.
void describe_gpu(PhysicalDevice& device) {
  Target& target = device.target;
  choose_dot_products(device, target);
  const std::vector<int> sizes = required_subgroup_sizes(device);
  target.architecture =
      recognize_architecture({.vendor = property<cl_uint>(device, CL_DEVICE_VENDOR_ID),
                              .name = device.info.name,
                              .smallest_subgroup = sizes.empty() ? usual_subgroup_size(device) : sizes[0],
                              .fast_mixed_sign_dot = target.dots.mixed_bytes,
                              .is_discrete = device.info.type == "discrete"});
  target.cores = count_cores(device, target.architecture);
  choose_shuffles(device, target);
}

Target target_of(const PhysicalDevice& device) {
  const auto largest = property<cl_ulong>(device, CL_DEVICE_MAX_MEM_ALLOC_SIZE);
  const size_t bindings = property<size_t>(device, CL_DEVICE_MAX_PARAMETER_SIZE) / (sizeof(cl_mem) + sizeof(cl_ulong));
  const size_t threads = std::min(kMostGroupThreads, property<size_t>(device, CL_DEVICE_MAX_WORK_GROUP_SIZE));
  const cl_ulong shared = std::min(kMostSharedBytes, property<cl_ulong>(device, CL_DEVICE_LOCAL_MEM_SIZE));
  return {.kind = Target::Kind::kOpenCl,
          .cores = static_cast<int>(std::max(property<cl_uint>(device, CL_DEVICE_MAX_COMPUTE_UNITS), 1U)),
          .looks_up_operands = true,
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

// Khronos's loader, which NVIDIA ships too, splits this variable where it lies. Child processes would inherit only its
// first driver, and so find other devices under the same URIs.
std::vector<cl_platform_id> find_platforms(const Api& api) {
  char* const drivers = std::getenv("OCL_ICD_FILENAMES");
  const std::string whole = drivers != nullptr ? drivers : "";
  std::vector<cl_platform_id> platforms = enumerate<cl_platform_id, cl_uint>(api.get_platforms);
  if (drivers != nullptr && drivers == std::getenv("OCL_ICD_FILENAMES")) std::ranges::copy(whole, drivers);
  return platforms;
}

}  // namespace

std::vector<PhysicalDevice> find_devices(const Api& api) {
  const std::vector<cl_platform_id> platforms = find_platforms(api);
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
      for (const char* later : {"OpenCL 2", "OpenCL 3"})
        device.version += text(device, CL_DEVICE_VERSION) >= later ? 1 : 0;
      device.get_subgroup_info = find_subgroup_query(device);
      device.target = target_of(device);
      device.target.is_emulated = device.info.type == "software";
      device.target.has_fragile_barriers = device.target.is_emulated;
      if (!device.target.is_emulated) describe_gpu(device);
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
