// What is particular to the OpenCL driver, on PoCL behind functions that count calls and fail on demand.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <tuple>
#include <utility>

#include "../environment.hpp"
#include "fixture.hpp"
#include "hal/loaders.hpp"
#include "hal/opencl/device.hpp"

namespace pumice::hal::testing {
namespace {

using opencl::Api;
using Reason = DeviceError::Reason;

constexpr size_t kCount = 256;

const Api& real() {
  static const Api kApi{.loader = open_first(opencl_loaders())};
  return kApi;
}

struct Spy {
  int calls_until_failure = -1;
  cl_int failure = CL_SUCCESS;
  int objects_made = 0;
  int objects_released = 0;

  bool strikes() {
    if (calls_until_failure < 0) return false;
    return calls_until_failure-- == 0;
  }
} spy;

template <auto Function>
void watch_call(Api& api) {
  api.*Function = [](auto... arguments) { return spy.strikes() ? spy.failure : (real().*Function)(arguments...); };
}

/// The functions that make an object take the place for their result last.
template <auto Create, auto Release>
void watch_object(Api& api) {
  api.*Create = [](auto... arguments) -> decltype((real().*Create)(arguments...)) {
    if (spy.strikes()) {
      *std::get<sizeof...(arguments) - 1>(std::tuple(arguments...)) = spy.failure;
      return nullptr;
    }
    ++spy.objects_made;
    return (real().*Create)(arguments...);
  };
  api.*Release = [](auto... arguments) {
    ++spy.objects_released;
    return (real().*Release)(arguments...);
  };
}

class OpenCl : public ValidatedTest {
 protected:
  void SetUp() override {
    ValidatedTest::SetUp();
    spy = {};
    pocl = opencl::find_devices(real()).back();
    watch_object<&Api::create_buffer, &Api::release_buffer>(pocl.api);
    watch_object<&Api::enqueue_map, &Api::enqueue_unmap>(pocl.api);
    watch_object<&Api::create_program, &Api::release_program>(pocl.api);
    watch_object<&Api::create_kernel, &Api::release_kernel>(pocl.api);
    watch_call<&Api::build_program>(pocl.api);
    watch_call<&Api::enqueue_read>(pocl.api);
    watch_call<&Api::enqueue_write>(pocl.api);
    watch_call<&Api::enqueue_copy>(pocl.api);
    watch_call<&Api::enqueue_kernel>(pocl.api);
    watch_call<&Api::enqueue_marker>(pocl.api);
    watch_call<&Api::flush>(pocl.api);
  }

  void TearDown() override {
    EXPECT_EQ(spy.objects_released, spy.objects_made);
    ValidatedTest::TearDown();
  }

  std::shared_ptr<Device> open() const { return opencl::open_device(pocl, UINT64_MAX); }

  /// Makes every kind of call, and checks the result.
  static void compute(Device& device) {
    const Words left = pattern(kCount, 1);
    const Words right = pattern(kCount, 2);
    const BufferRange sum = upload(device, left, Memory::kReadback);
    const BufferRange copy = upload(device, left);
    const Adder add(device, kCount);
    run(device, {add(upload(device, left, Memory::kUpload), upload(device, right), sum), Barrier{}, Copy{sum, copy}});
    EXPECT_EQ(download(device, sum), sum_of(left, right));
    EXPECT_EQ(download(device, copy), sum_of(left, right));
  }

  opencl::PhysicalDevice pocl{.api = real()};
};

TEST_F(OpenCl, ChildProcessesInheritAllTheListedDrivers) {
  set_environment_variable("OCL_ICD_FILENAMES", "first.so:second.so");
  Api api = real();
  api.get_platforms = [](auto... arguments) {  // as Khronos's loader does
    if (char* separator = std::strchr(std::getenv("OCL_ICD_FILENAMES"), ':')) *separator = '\0';
    return real().get_platforms(arguments...);
  };
  opencl::find_devices(api);
  EXPECT_STREQ(std::getenv("OCL_ICD_FILENAMES"), "first.so:second.so");
  set_environment_variable("OCL_ICD_FILENAMES", "");
}

TEST_F(OpenCl, AGpuComesFirstThoughItsPlatformIsListedLast) {
  static char card = 0;  // its address stands for the platform and its device
  static cl_platform_id cpu_platform = pocl.platform;
  static cl_device_id cpu = pocl.handle;
  Api api = real();
  api.get_platforms = [](cl_uint capacity, cl_platform_id* platforms, cl_uint* count) -> cl_int {
    if (count != nullptr) *count = 2;
    if (capacity > 0) std::ranges::copy(std::array{cpu_platform, reinterpret_cast<cl_platform_id>(&card)}, platforms);
    return CL_SUCCESS;
  };
  api.get_devices = [](cl_platform_id platform, cl_device_type, cl_uint capacity, cl_device_id* devices,
                       cl_uint* count) -> cl_int {
    if (count != nullptr) *count = 1;
    if (capacity > 0) *devices = platform == cpu_platform ? cpu : reinterpret_cast<cl_device_id>(&card);
    return CL_SUCCESS;
  };
  api.get_device_info = [](cl_device_id device, cl_device_info name, size_t capacity, void* value, size_t* size) {
    const cl_int result = real().get_device_info(cpu, name, capacity, value, size);
    if (device != cpu && name == CL_DEVICE_TYPE) *static_cast<cl_device_type*>(value) = CL_DEVICE_TYPE_GPU;
    if (device != cpu && name == CL_DEVICE_HOST_UNIFIED_MEMORY) *static_cast<cl_bool*>(value) = CL_FALSE;
    return result;
  };
  std::vector<std::string> seen;
  for (const auto& device : opencl::find_devices(api)) seen.push_back(device.info.uri + " " + device.info.type);
  EXPECT_EQ(seen, (std::vector<std::string>{"opencl://0 discrete", "opencl://1 software"}));
}

using Answers = std::map<cl_device_info, std::string>;

template <typename Value>
std::string bytes_of(const Value& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

/// The target of PoCL's device, if it were a GPU that answered some queries otherwise.
Target target_with(const std::string& name, cl_uint vendor, cl_uint units, const std::string& extensions,
                   Answers more) {
  static Answers answers;
  answers = std::move(more);
  answers.insert({{CL_DEVICE_TYPE, bytes_of(cl_device_type{CL_DEVICE_TYPE_GPU})},
                  {CL_DEVICE_NAME, name},
                  {CL_DEVICE_VENDOR_ID, bytes_of(vendor)},
                  {CL_DEVICE_MAX_COMPUTE_UNITS, bytes_of(units)},
                  {CL_DEVICE_EXTENSIONS, extensions}});
  Api api = real();
  api.get_device_info = [](cl_device_id device, cl_device_info query, size_t capacity, void* value, size_t* size) {
    if (!answers.contains(query)) return real().get_device_info(device, query, capacity, value, size);
    const std::string& answer = answers.at(query);
    if (size != nullptr) *size = answer.size();
    if (value != nullptr && capacity < answer.size()) return CL_INVALID_VALUE;
    if (value != nullptr) std::ranges::copy(answer, static_cast<char*>(value));
    return CL_SUCCESS;
  };
  return opencl::find_devices(api).back().target;
}

TEST_F(OpenCl, EachVendorsGpuGetsItsOwnInstructionsAndCores) {
  using enum OpenClDialect;
  const auto summary = [](const Target& target) {
    return std::tuple(target.architecture.name, target.cores, target.subgroup_size, target.shuffle_dialect,
                      target.dots.signed_bytes, target.dots.mixed_bytes, target.dot_dialect);
  };
  const std::string intel = "cl_intel_subgroups cl_intel_required_subgroup_size cl_khr_integer_dot_product";
  const std::string khronos = "cl_khr_subgroups cl_khr_subgroup_shuffle";
  const std::string sizes = bytes_of(std::array<size_t, 3>{8, 16, 32});
  const std::string accelerated = bytes_of(std::array<cl_bool, 6>{1, 1, 1, 1, 1, 1});
  const auto nvidia = [](cl_uint major) { return Answers{{0x4000, bytes_of(major)}, {0x4001, bytes_of(0U)}}; };

  EXPECT_EQ(summary(target_with("Iris Xe", 0x8086, 96, intel,
                                {{0x4108, sizes}, {0x4254, bytes_of(16U)}, {0x1075, accelerated}})),
            std::tuple("intel-xe", 6, 16, kIntel, true, true, kKhronos));
  EXPECT_EQ(summary(target_with("UHD Graphics 620", 0x8086, 24, intel, {{0x4108, sizes}})),
            std::tuple("intel-xe", 3, 16, kIntel, false, false, kKhronos));
  EXPECT_EQ(summary(target_with("NVIDIA H100", 0x10de, 132, "cl_nv_device_attribute_query", nvidia(9))),
            std::tuple("nvidia", 132, 32, kPtx, true, true, kPtx));
  EXPECT_EQ(summary(target_with("Tesla P100", 0x10de, 56, "cl_nv_device_attribute_query", nvidia(6))),
            std::tuple("nvidia", 56, 32, kPtx, false, false, kKhronos));
  EXPECT_EQ(summary(target_with("Mali-G78", 0x13b5, 14, khronos + " cl_arm_integer_dot_product_int8",
                                {{0x1067, bytes_of(size_t{16})}})),
            std::tuple("generic", 14, 16, kKhronos, true, false, kArm));
  EXPECT_EQ(summary(target_with("Other", 1, 4, "", {})), std::tuple("generic", 4, 1, kKhronos, false, false, kKhronos));
}

TEST_F(OpenCl, AKernelThatGetsNarrowerSubgroupsThanItNeedsIsUnsupported) {
  pocl.target.subgroup_size = 16;
  pocl.get_subgroup_info = [](cl_kernel, cl_device_id, cl_uint, size_t, const void*, size_t, void* lanes, size_t*) {
    *static_cast<size_t*>(lanes) = 8;
    return CL_SUCCESS;
  };
  OpenClKernel kernel{"__kernel void run(__global uint* out, ulong offset) { *out = 1; }", {true}, 64};
  EXPECT_NO_THROW(open()->build({"plain", kernel}));
  kernel.uses_subgroups = true;
  EXPECT_THROW(open()->build({"shuffling", kernel}), UnsupportedError);
}

TEST_F(OpenCl, AnyCallMayRunOutOfMemoryAndTheDeviceWorksOn) {
  const auto device = open();
  int errors = 0;
  for (int skipped = 0; spy.calls_until_failure < 0; ++skipped) {
    device->trim();
    spy.calls_until_failure = skipped;
    spy.failure = CL_OUT_OF_RESOURCES;
    const std::optional<Reason> reason = reason_of([&] { compute(*device); });
    errors += reason ? 1 : 0;
    EXPECT_EQ(reason.value_or(Reason::kOutOfMemory), Reason::kOutOfMemory) << skipped;  // an allocation is tried again
    EXPECT_EQ(device->memory_stats().live_buffers, 0U) << skipped;
  }
  EXPECT_GE(errors, 10);
}

TEST_F(OpenCl, AKernelThatDoesNotCompileIsUnsupportedAndSaysWhy) {
  const auto device = open();
  spy.calls_until_failure = 1;  // past the making of the program
  spy.failure = CL_BUILD_PROGRAM_FAILURE;
  try {
    const Adder add(*device, kCount);
    ADD_FAILURE() << "the kernel was built";
  } catch (const UnsupportedError& error) {
    EXPECT_NE(std::strstr(error.what(), "rejected kernel \"add\": CL_BUILD_PROGRAM_FAILURE"), nullptr) << error.what();
  }
  compute(*device);
}

// As NVIDIA's driver reports a kernel's fault.
TEST_F(OpenCl, AFailedWaitLosesTheDeviceFreesItsBuffersAndANewOneOpens) {
  const auto healthy_wait = std::exchange(pocl.api.wait_for_events, [](auto...) { return CL_OUT_OF_RESOURCES; });
  const auto device = open();
  EXPECT_EQ(reason_of([&] { compute(*device); }), Reason::kLost);
  EXPECT_TRUE(device->is_lost());
  EXPECT_EQ(reason_of([&] { device->allocate(4, Memory::kDevice); }), Reason::kLost);
  EXPECT_EQ(device->memory_stats().live_buffers, 0U);
  pocl.api.wait_for_events = healthy_wait;
  compute(*open());
}

}  // namespace
}  // namespace pumice::hal::testing
