// The C interface's devices and arrays.
#include "capi/handles.hpp"
#include "graph/primitives.hpp"

namespace pumice::capi {
namespace {

// The numbers are the same. They are also part of the ABI, so a new type goes at the end.
static_assert(PUMICE_F32 == static_cast<int>(DType::kF32) && PUMICE_F8E8M0 == static_cast<int>(DType::kF8E8M0));

bool is_dtype(pumice_dtype dtype) { return dtype >= PUMICE_BOOL && dtype <= PUMICE_F8E8M0; }

DType dtype_from(pumice_dtype dtype) {
  require<InputError>(is_dtype(dtype), "{} is no element type", dtype);
  return static_cast<DType>(dtype);
}

pumice_device_info info_of(const DeviceInfo& info) {
  return {info.uri.c_str(),    info.name.c_str(), info.type.c_str(),
          info.vendor.c_str(), info.uuid.c_str(), info.memory_bytes};
}

}  // namespace

std::span<const std::byte> bytes_at(const void* data, size_t size) {
  return {static_cast<const std::byte*>(size == 0 ? data : given(data, "data")), size};
}

HostView view_of(const pumice_tensor& tensor) {
  require<InputError>(tensor.rank >= 0 && tensor.rank <= kMaxRank, "a tensor has 0 to {} axes, not {}", kMaxRank,
                      tensor.rank);
  const int64_t* shape = tensor.rank == 0 ? nullptr : given(tensor.shape, "shape");
  return {dtype_from(tensor.dtype), {shape, shape + tensor.rank}, bytes_at(tensor.data, tensor.size_bytes)};
}

}  // namespace pumice::capi

using namespace pumice;
using namespace pumice::capi;

pumice_status pumice_list_devices(void (*visit)(void* context, const pumice_device_info* info), void* context) {
  return attempt([&] {
    given(visit, "visit");
    for (const std::string& driver : query_available_drivers()) {
      for (const DeviceInfo& device : get_driver(driver).query_available_devices()) {
        const pumice_device_info info = info_of(device);
        visit(context, &info);
      }
    }
  });
}

pumice_status pumice_device_open(const char* uri, pumice_device** device) {
  return create(device, [&] { return uri != nullptr ? get_device(uri) : get_first_device(); });
}

pumice_status pumice_device_describe(const pumice_device* device, pumice_device_info* info) {
  return attempt([&] { *given(info, "info") = info_of(given(device, "device")->device.info()); });
}

pumice_status pumice_device_memory_stats(const pumice_device* device, pumice_memory_stats* stats) {
  return attempt([&] {
    const MemoryStats now = given(device, "device")->device.memory_stats();
    *given(stats, "stats") = {now.live_buffers, now.live_bytes, now.peak_bytes, now.reserved_bytes, now.budget_bytes};
  });
}

pumice_status pumice_device_trim(const pumice_device* device) {
  return attempt([&] { given(device, "device")->device.trim(); });
}

void pumice_device_release(pumice_device* device) { release(device); }

const char* pumice_dtype_name(pumice_dtype dtype) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the names are literals
  return is_dtype(dtype) ? name_of(static_cast<DType>(dtype)).data() : nullptr;
}

size_t pumice_dtype_size(pumice_dtype dtype) { return is_dtype(dtype) ? size_of(static_cast<DType>(dtype)) : 0; }

pumice_status pumice_array_create(const pumice_device* device, const pumice_tensor* tensor, pumice_array** array) {
  return create(array, [&] { return asarray(view_of(*given(tensor, "tensor")), given(device, "device")->device); });
}

pumice_status pumice_array_view(const pumice_array* array, pumice_tensor* tensor) {
  return attempt([&] {
    const Array& held = given(array, "array")->array;
    *given(tensor, "tensor") = {
        static_cast<pumice_dtype>(held.dtype()), static_cast<int32_t>(held.shape().size()), held.shape().data(),
        held.device().info().type == "cpu" ? held.host_view().bytes.data() : nullptr, held.size_bytes()};
  });
}

pumice_status pumice_array_wait(const pumice_array* array) {
  return attempt([&] { given(array, "array")->array.wait(); });
}

pumice_status pumice_array_read(const pumice_array* array, pumice_dtype dtype, void* destination, size_t size_bytes) {
  return attempt([&] {
    if (size_bytes > 0) given(destination, "destination");
    given(array, "array")->array.copy_to(dtype_from(dtype), {static_cast<std::byte*>(destination), size_bytes});
  });
}

void pumice_array_release(pumice_array* array) { release(array); }
