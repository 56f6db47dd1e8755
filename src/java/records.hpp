// The C interface's structures, and the Java records that stand for them.
#pragma once

#include "marshalling.hpp"
#include "pumice/pumice.h"

namespace pumice::java {

/// What the records have in common. Each specialisation names its Java class in `kClass`.
template <typename T>
struct MarshalRecord {
  using Type = jobject;
  static std::string descriptor() { return std::string("L") + Marshal<T>::kClass + ";"; }
};

/// A pumice_device_info that owns its text.
struct DeviceInfo {
  explicit DeviceInfo(const pumice_device_info& info)
      : uri(info.uri),
        name(info.name),
        type(info.type),
        vendor(info.vendor),
        uuid(info.uuid),
        bytes(info.memory_bytes) {}

  Text uri, name, type, vendor, uuid;
  uint64_t bytes;
};

template <>
struct Marshal<DeviceInfo> : MarshalRecord<DeviceInfo> {
  static constexpr const char* kClass = "org/pumice/DeviceInfo";

  static jobject to_java(JNIEnv* env, const DeviceInfo& info) {
    return new_object(env, kClass, info.uri, info.name, info.type, info.vendor, info.uuid, info.bytes);
  }
};

template <>
struct Marshal<pumice_memory_stats> : MarshalRecord<pumice_memory_stats> {
  static constexpr const char* kClass = "org/pumice/MemoryStats";

  static jobject to_java(JNIEnv* env, const pumice_memory_stats& stats) {
    return new_object(env, kClass, stats.live_buffers, stats.live_bytes, stats.peak_bytes, stats.reserved_bytes,
                      stats.budget_bytes);
  }
};

template <>
struct Marshal<pumice_tensor_info> : MarshalRecord<pumice_tensor_info> {
  static constexpr const char* kClass = "org/pumice/TensorInfo";

  static jobject to_java(JNIEnv* env, const pumice_tensor_info& info) {
    const bool has_rank = info.rank >= 0;
    const int32_t rank = has_rank ? info.rank : 0;
    return new_object(env, kClass, Text(info.name), info.dtype, has_rank,
                      std::vector<int64_t>(info.shape, info.shape + rank),
                      std::vector<Text>(info.dim_names, info.dim_names + rank));
  }
};

/// Only its type and shape reach Java.
template <>
struct Marshal<pumice_tensor> : MarshalRecord<pumice_tensor> {
  static constexpr const char* kClass = "org/pumice/TensorType";

  static jobject to_java(JNIEnv* env, const pumice_tensor& tensor) {
    return new_object(env, kClass, tensor.dtype, std::vector<int64_t>(tensor.shape, tensor.shape + tensor.rank));
  }
};

/// A pumice_input that owns its name and shape.
struct Input {
  Text name;
  pumice_dtype dtype;
  std::vector<int64_t> shape;
  Bytes data;
  const pumice_array* array;

  pumice_input view() const {
    return {name.c_str(), {dtype, static_cast<int32_t>(shape.size()), shape.data(), data.data(), data.size()}, array};
  }
};

template <>
struct Marshal<Input> : MarshalRecord<Input> {
  static constexpr const char* kClass = "org/pumice/Native$Input";

  static Input from_java(JNIEnv* env, jobject input) {
    const LocalFrame frame(env);
    return {read_field<Text>(env, input, "name"), read_field<pumice_dtype>(env, input, "dataType"),
            read_field<std::vector<int64_t>>(env, input, "shape"), read_field<Bytes>(env, input, "data"),
            read_field<const pumice_array*>(env, input, "array")};
  }
};

}  // namespace pumice::java
