// The part of PJRT's C interface that the plugin speaks, as of version 0.67.
//
// Each call takes one record, with both its arguments and its results, and returns null or a Failure. Callers that know
// a later version pass longer records, which start as these do. Handles are opaque to the caller, so here they point
// straight at our own objects. tests/python/xla/test_pjrt_header.py checks every offset against the specification.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <span>
#include <string_view>

namespace pumice::pjrt {

struct Failure;
struct Event;
class Buffer;
struct Executable;
/// A client has one device with one memory, so it also serves as the handle of those, and of the device's description.
struct Client;

namespace api {

inline constexpr int kMajorVersion = 0;
inline constexpr int kMinorVersion = 67;

// The specification's enumerations are as wide as an int.
// NOLINTBEGIN(performance-enum-size)
enum class Code : int {
  kInvalidArgument = 3,
  kResourceExhausted = 8,
  kUnimplemented = 12,
  kInternal = 13,
  kUnavailable = 14,
};

enum class ElementType : int {
  kInvalid,
  kPred,
  kS8,
  kS16,
  kS32,
  kS64,
  kU8,
  kU16,
  kU32,
  kU64,
  kF16,
  kF32,
  kF64,
  kBF16,
  kC64,
  kC128,
  kF8E5M2,
  kF8E4M3FN,
  kF8E5M2FNUZ = 19,
  kF8E4M3FNUZ,
  kS4,
  kU4,
  kToken,
  kS2,
  kU2,
  kF8E8M0FNU = 28,
  kF4E2M1FN,
};

enum class ValueType : int { kString, kInt64, kInt64List };
enum class LayoutType : int { kTiled, kStrides };
// NOLINTEND(performance-enum-size)

/// A pointer, and then a count.
template <typename Item>
struct List {
  const Item* data = nullptr;
  size_t size = 0;

  std::span<const Item> items() const { return {data, size}; }
};
using Text = List<char>;

auto list_of(const auto& items) { return List{std::data(items), std::size(items)}; }
inline std::string_view text_of(Text text) { return {text.data, text.size}; }

/// Every record starts with this.
struct Header {
  size_t struct_size = 0;
  const void* extension_start = nullptr;
};

/// The record of a call that only names an object.
template <typename Object>
struct Action {
  Header header;
  Object* object;
};

/// The record of a call that asks one thing of an object.
template <typename Object, typename Answer>
struct Query {
  Header header;
  Object* object;
  Answer answer;
};

struct NamedValue {
  Header header;
  Text name;
  ValueType type;
  const void* string_value;  ///< Or the list's items.
  size_t value_size;
};

struct PluginAttributes {
  Header header;
  List<NamedValue> attributes;
};

struct EventOnReady {
  Header header;
  Event* event;
  void (*callback)(Failure* failure, void* user_arg);
  void* user_arg;
};

struct ClientCreate {
  Header header;
  List<NamedValue> create_options;
  std::array<void*, 4> kv_get_callback;  ///< With the other ways to reach a cluster's shared store.
  Client* client;
};

struct DeviceLookup {
  Header header;
  Client* client;
  int id;
  Client* device;
};

struct Program {
  Header header;
  Text code;
  Text format;
};

struct ClientCompile {
  Header header;
  Client* client;
  const Program* program;
  Text compile_options;
  Executable* executable;
};

struct ClientDefaultDeviceAssignment {
  Header header;
  Client* client;
  int num_replicas;
  int num_partitions;
  size_t default_assignment_size;
  int* default_assignment;
};

struct MemoryLayout {
  Header header;
  Header tiled;                  ///< Or that of the strides, which are not read.
  List<int64_t> minor_to_major;  ///< The axes, innermost first.
  std::array<const void*, 2> tile_dims;
  size_t num_tiles;
  LayoutType type;
};

struct ClientBufferFromHostBuffer {
  Header header;
  Client* client;
  const std::byte* data;
  ElementType type;
  List<int64_t> dims;
  List<int64_t> byte_strides;  ///< None if the elements are dense.
  int host_buffer_semantics;
  Client* device;
  Client* memory;
  const MemoryLayout* device_layout;
  Event* done_with_host_buffer;
  Buffer* buffer;
};

struct DeviceDescriptionAttributes {
  Header header;
  Client* device_description;
  size_t num_attributes;
  const NamedValue* attributes;
};

struct Statistic {
  int64_t value = 0;
  bool is_set = false;
};

struct DeviceMemoryStats {
  Header header;
  Client* device;
  int64_t bytes_in_use;
  Statistic peak_bytes_in_use;
  Statistic num_allocs;
  Statistic largest_alloc_size;
  Statistic bytes_limit;
  Statistic bytes_reserved;
  Statistic peak_bytes_reserved;
  Statistic bytes_reservable_limit;
  Statistic largest_free_block_bytes;
  Statistic pool_bytes;
  Statistic peak_pool_bytes;
};

struct ExecutableOutputMemoryKinds {
  Header header;
  Executable* executable;
  size_t num_outputs;
  const char* const* memory_kinds;
  const size_t* memory_kind_sizes;
};

struct ExecutableOutputDimensions {
  Header header;
  Executable* executable;
  size_t num_outputs;
  const int64_t* dims;      ///< Of all the outputs, in a row.
  const size_t* dim_sizes;  ///< Their ranks.
};

struct ExecuteOptions {
  Header header;
  std::array<const void*, 4> send_callbacks;  ///< With the rest that serves `send` and `recv`.
  int launch_id;
  List<int64_t> non_donatable_input_indices;
};

/// Each list has an entry for each device.
struct LoadedExecutableExecute {
  Header header;
  Executable* executable;
  const ExecuteOptions* options;
  Buffer* const* const* argument_lists;
  size_t num_devices;
  size_t num_args;
  Buffer** const* output_lists;
  Event** device_complete_events;  ///< Null if they are not wanted.
};

struct BufferToHostBuffer {
  Header header;
  Buffer* src;
  const MemoryLayout* host_layout;
  std::byte* dst;  ///< Null to ask for the size.
  size_t dst_size;
  Event* event;
};

struct BufferCopy {
  Header header;
  Buffer* buffer;
  Client* destination;
  Buffer* dst_buffer;
};

template <typename Record>
using Entry = Failure* (*)(Record*);

/// Fails as unimplemented.
Failure* refuse(Header* record);

/// Entries in a row that the plugin does not offer.
template <size_t kCount>
struct Refused {
  constexpr Refused() { entries.fill(refuse); }
  std::array<Entry<Header>, kCount> entries{};
};

/// The plugin's functions, under the specification's names and in its order.
struct Table {
  Header header = {sizeof(Table)};
  Header version_header = {sizeof(Header) + 2 * sizeof(int)};
  int major_version = kMajorVersion;
  int minor_version = kMinorVersion;

  void (*error_destroy)(Action<Failure>*) = nullptr;
  void (*error_message)(Query<Failure, Text>*) = nullptr;
  Entry<Query<Failure, Code>> error_get_code = nullptr;
  Entry<Header> plugin_initialize = nullptr;
  Entry<PluginAttributes> plugin_attributes = nullptr;

  Entry<Action<Event>> event_destroy = nullptr;
  Entry<Query<Event, bool>> event_is_ready = nullptr;
  Entry<Action<Event>> event_error = nullptr;
  Entry<Action<Event>> event_await = nullptr;
  Entry<EventOnReady> event_on_ready = nullptr;

  Entry<ClientCreate> client_create = nullptr;
  Entry<Action<Client>> client_destroy = nullptr;
  Entry<Query<Client, Text>> client_platform_name = nullptr;
  Entry<Query<Client, int>> client_process_index = nullptr;
  Entry<Query<Client, Text>> client_platform_version = nullptr;
  Entry<Query<Client, List<Client*>>> client_devices = nullptr;
  Entry<Query<Client, List<Client*>>> client_addressable_devices = nullptr;
  Entry<DeviceLookup> client_lookup_device = nullptr;
  Entry<DeviceLookup> client_lookup_addressable_device = nullptr;
  Entry<Query<Client, List<Client*>>> client_addressable_memories = nullptr;
  Entry<ClientCompile> client_compile = nullptr;
  Entry<ClientDefaultDeviceAssignment> client_default_device_assignment = nullptr;
  Entry<ClientBufferFromHostBuffer> client_buffer_from_host_buffer = nullptr;

  Entry<Query<Client, int>> device_description_id = nullptr;
  Entry<Query<Client, int>> device_description_process_index = nullptr;
  Entry<DeviceDescriptionAttributes> device_description_attributes = nullptr;
  Entry<Query<Client, Text>> device_description_kind = nullptr;
  Entry<Query<Client, Text>> device_description_debug_string = nullptr;
  Entry<Query<Client, Text>> device_description_to_string = nullptr;
  Entry<Query<Client, Client*>> device_get_description = nullptr;
  Entry<Query<Client, bool>> device_is_addressable = nullptr;
  Entry<Query<Client, int>> device_local_hardware_id = nullptr;
  Entry<Query<Client, List<Client*>>> device_addressable_memories = nullptr;
  Entry<Query<Client, Client*>> device_default_memory = nullptr;
  Entry<DeviceMemoryStats> device_memory_stats = nullptr;
  Entry<Query<Client, int>> memory_id = nullptr;
  Entry<Query<Client, Text>> memory_kind = nullptr;
  Entry<Query<Client, Text>> memory_debug_string = nullptr;
  Entry<Query<Client, Text>> memory_to_string = nullptr;
  Entry<Query<Client, List<Client*>>> memory_addressable_by_devices = nullptr;

  Entry<Action<Executable>> executable_destroy = nullptr;
  Entry<Query<Executable, Text>> executable_name = nullptr;
  Entry<Query<Executable, size_t>> executable_num_replicas = nullptr;
  Entry<Query<Executable, size_t>> executable_num_partitions = nullptr;
  Entry<Query<Executable, size_t>> executable_num_outputs = nullptr;
  Entry<Query<Executable, int64_t>> executable_size_of_generated_code_in_bytes = nullptr;
  Refused<1> cost_analysis;
  Entry<ExecutableOutputMemoryKinds> executable_output_memory_kinds = nullptr;
  Refused<2> optimized_and_serialized_programs;
  Entry<Action<Executable>> loaded_executable_destroy = nullptr;
  Entry<Query<Executable, Executable*>> loaded_executable_get_executable = nullptr;
  Entry<Query<Executable, List<Client*>>> loaded_executable_addressable_devices = nullptr;
  Entry<Action<Executable>> loaded_executable_delete = nullptr;
  Entry<Query<Executable, bool>> loaded_executable_is_deleted = nullptr;
  Entry<LoadedExecutableExecute> loaded_executable_execute = nullptr;
  Refused<2> deserializing_and_fingerprint;

  Entry<Action<Buffer>> buffer_destroy = nullptr;
  Entry<Query<Buffer, ElementType>> buffer_element_type = nullptr;
  Entry<Query<Buffer, List<int64_t>>> buffer_dimensions = nullptr;
  Entry<Query<Buffer, List<int64_t>>> buffer_unpadded_dimensions = nullptr;
  Entry<Query<Buffer, List<size_t>>> buffer_dynamic_dimension_indices = nullptr;
  Refused<1> layout;
  Entry<Query<Buffer, size_t>> buffer_on_device_size_in_bytes = nullptr;
  Entry<Query<Buffer, Client*>> buffer_device = nullptr;
  Entry<Query<Buffer, Client*>> buffer_memory = nullptr;
  Entry<Action<Buffer>> buffer_delete = nullptr;
  Entry<Query<Buffer, bool>> buffer_is_deleted = nullptr;
  Entry<BufferCopy> buffer_copy_to_device = nullptr;
  Entry<BufferToHostBuffer> buffer_to_host_buffer = nullptr;
  Entry<Query<Buffer, bool>> buffer_is_on_cpu = nullptr;
  Entry<Query<Buffer, Event*>> buffer_ready_event = nullptr;
  Refused<4> raw_addresses;
  Refused<5> streams;
  Refused<8> topologies;

  Entry<Query<Executable, List<ElementType>>> executable_output_element_types = nullptr;
  Entry<ExecutableOutputDimensions> executable_output_dimensions = nullptr;
  Entry<BufferCopy> buffer_copy_to_memory = nullptr;
  Refused<4> views_and_reports;
  Entry<Query<Client, int>> memory_kind_id = nullptr;
  Refused<14> contexts_and_raw_transfers;
};

}  // namespace api
}  // namespace pumice::pjrt
