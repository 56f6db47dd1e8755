// Pumice as a PJRT plugin: its table, its errors and its attributes.
#include "pjrt/plugin.hpp"

#include <new>

#include "pjrt/entries.hpp"
#include "pumice/errors.hpp"

namespace pumice::pjrt {
namespace {

struct Plugin {
  Framework framework;
  api::Table table;
  std::vector<api::NamedValue> attributes;
};

// Never destroyed, since a framework's objects may outlive ours.
Plugin& plugin() {
  static auto* const kPlugin = new Plugin;
  return *kPlugin;
}

api::Code code_of(const std::exception& error) {
  if (const auto* device = dynamic_cast<const DeviceError*>(&error)) {
    const bool is_full = device->reason() == DeviceError::Reason::kOutOfMemory;
    return is_full ? api::Code::kResourceExhausted : api::Code::kUnavailable;
  }
  if (dynamic_cast<const std::bad_alloc*>(&error)) return api::Code::kResourceExhausted;
  if (dynamic_cast<const UnsupportedError*>(&error)) return api::Code::kUnimplemented;
  const bool is_callers_fault = dynamic_cast<const InputError*>(&error) || dynamic_cast<const ModelError*>(&error);
  return is_callers_fault ? api::Code::kInvalidArgument : api::Code::kInternal;
}

void offer_errors(api::Table& table) {
  table.error_destroy = [](api::Action<Failure>* action) { delete action->object; };
  table.error_message = [](api::Query<Failure, api::Text>* query) {
    query->answer = api::list_of(query->object->message);
  };
  answer(table.error_get_code, [](const Failure& failure) { return failure.code; });
}

void set_up(Plugin& self, Framework framework) {
  self.framework = std::move(framework);
  if (self.framework.to_text) {  // or the caller would lower its programs to a version that is months old
    constexpr std::string_view kName = "stablehlo_current_version";
    const auto& version = self.framework.stablehlo_version;
    self.attributes.push_back(
        {{sizeof(api::NamedValue)}, api::list_of(kName), api::ValueType::kInt64List, version.data(), version.size()});
  }
  offer(self.table.plugin_initialize, [](const api::Header&) {});
  offer(self.table.plugin_attributes,
        [](api::PluginAttributes& record) { record.attributes = api::list_of(plugin().attributes); });
  for (const auto offer_some : {offer_errors, offer_events, offer_clients, offer_buffers, offer_executables})
    offer_some(self.table);
}

}  // namespace

Failure* current_failure() {
  try {
    throw;
  } catch (const std::exception& error) {
    return new Failure{code_of(error), error.what()};
  } catch (...) {
    return new Failure{api::Code::kInternal, "an unknown exception was thrown in Pumice"};
  }
}

Failure* api::refuse(Header* /*record*/) {
  return new Failure{Code::kUnimplemented, "Pumice's device does not have this feature of PJRT"};
}

const api::Table& connect(Framework framework) {
  static const api::Table& kTable = (set_up(plugin(), std::move(framework)), plugin().table);
  return kTable;
}

const Framework& framework() { return plugin().framework; }

}  // namespace pumice::pjrt
