// A client: one Pumice device, as PJRT describes it.
#include "pjrt/client.hpp"

#include "base/check.hpp"
#include "pjrt/entries.hpp"

namespace pumice::pjrt {
namespace {

constexpr std::string_view kPlatform = "pumice";

Device open_device(std::span<const api::NamedValue> options) {
  for (const api::NamedValue& option : options) {
    if (api::text_of(option.name) != "uri") continue;  // JAX hands every plugin the options that are meant for any
    require<InputError>(option.type == api::ValueType::kString, "the option \"uri\" must be a string");
    return get_device({static_cast<const char*>(option.string_value), option.value_size});
  }
  return get_first_device();
}

void report_memory(api::DeviceMemoryStats& record) {
  const MemoryStats stats = record.device->device.memory_stats();
  const auto known = [](uint64_t value) { return api::Statistic{static_cast<int64_t>(value), true}; };
  record = {.header = record.header,
            .device = record.device,
            .bytes_in_use = static_cast<int64_t>(stats.live_bytes),
            .peak_bytes_in_use = known(stats.peak_bytes),
            .num_allocs = known(stats.live_buffers),
            .bytes_limit = known(stats.budget_bytes),
            .pool_bytes = known(stats.reserved_bytes)};
}

void assign_devices(const api::ClientDefaultDeviceAssignment& record) {
  require<InputError>(record.num_replicas == 1 && record.num_partitions == 1 && record.default_assignment_size >= 1,
                      "there is one device, so there cannot be {} replicas of {} partitions", record.num_replicas,
                      record.num_partitions);
  record.default_assignment[0] = 0;
}

}  // namespace

Client::Client(Device opened)
    : device(std::move(opened)),
      version(fmt::format("{} {}", device.info().uri, device.info().driver_version)),
      description(fmt::format("PumiceDevice(id=0, uri={:?})", device.info().uri)) {}

void offer_clients(api::Table& table) {
  offer(table.client_create,
        [](api::ClientCreate& record) { record.client = new Client(open_device(record.create_options.items())); });
  offer_to_destroy(table.client_destroy);
  offer(table.client_default_device_assignment, [](const auto& record) { assign_devices(record); });
  offer(table.device_memory_stats, [](auto& record) { report_memory(record); });
  offer(table.device_description_attributes, [](api::DeviceDescriptionAttributes& record) {
    record.num_attributes = 0;
    record.attributes = nullptr;
  });
  for (auto* entry : {&table.client_lookup_device, &table.client_lookup_addressable_device}) {
    offer(*entry, [](api::DeviceLookup& record) {
      require<InputError>(record.id == 0, "there is no device {}", record.id);
      record.device = record.client;
    });
  }

  answer(table.client_platform_name, [](const Client&) { return api::list_of(kPlatform); });
  answer(table.client_platform_version, [](const Client& client) { return api::list_of(client.version); });
  answer(table.device_description_kind, [](const Client& client) { return api::list_of(client.device.info().name); });
  answer(table.device_is_addressable, [](const Client&) { return true; });
  for (auto* entry : {&table.device_description_debug_string, &table.device_description_to_string})
    answer(*entry, [](const Client& client) { return api::list_of(client.description); });
  for (auto* entry : {&table.memory_kind, &table.memory_debug_string, &table.memory_to_string})
    answer(*entry, [](const Client&) { return api::list_of(kMemoryKind); });
  for (auto* entry : {&table.device_get_description, &table.device_default_memory})
    answer(*entry, [](Client& client) { return &client; });
  for (auto* entry : {&table.client_devices, &table.client_addressable_devices, &table.client_addressable_memories,
                      &table.device_addressable_memories, &table.memory_addressable_by_devices})
    answer(*entry, [](const Client& client) { return client.as_list(); });
  for (auto* entry :
       {&table.client_process_index, &table.device_description_id, &table.device_description_process_index,
        &table.device_local_hardware_id, &table.memory_id, &table.memory_kind_id})
    answer(*entry, [](const Client&) { return 0; });
}

}  // namespace pumice::pjrt
