// Turning functions that throw into the entries of PJRT's table.
#pragma once

#include <exception>
#include <string>

#include "pjrt/api.hpp"

namespace pumice::pjrt {

struct Failure {
  api::Code code;
  std::string message;
};

/// Of the exception that is being handled. The caller of the plugin destroys it.
Failure* current_failure();

/// Sets `entry` to call `Function`, which captures nothing, with the record.
template <typename Record, typename Function>
void offer(api::Entry<Record>& entry, Function /*function*/) {
  entry = [](Record* record) -> Failure* {
    try {
      Function()(*record);
      return nullptr;
    } catch (...) {
      return current_failure();
    }
  };
}

/// The same, for a function that takes the object and gives the answer.
template <typename Object, typename Answer, typename Function>
void answer(api::Entry<api::Query<Object, Answer>>& entry, Function /*function*/) {
  offer(entry, [](api::Query<Object, Answer>& query) { query.answer = Function()(*query.object); });
}

template <typename Object>
void offer_to_destroy(api::Entry<api::Action<Object>>& entry) {
  offer(entry, [](const api::Action<Object>& action) { delete action.object; });
}

// Each file offers the entries of its own kind of object.
void offer_events(api::Table& table);
void offer_clients(api::Table& table);
void offer_buffers(api::Table& table);
void offer_executables(api::Table& table);

}  // namespace pumice::pjrt
