// What the C interface's handles hold, and how its functions turn exceptions into statuses.
#pragma once

#include <stop_token>

#include "base/check.hpp"
#include "base/system.hpp"
#include "pumice/pumice.h"
#include "pumice/pumice.hpp"

// NOLINTBEGIN(readability-identifier-naming): the names are C's
struct pumice_token {
  std::stop_source source;
};
struct pumice_device {
  pumice::Device device;
};
struct pumice_array {
  pumice::Array array;
};
struct pumice_options {
  pumice::LoadOptions options;
  pumice::GeneratorOptions generation = {};  // only those that `options` lacks
};
// NOLINTEND(readability-identifier-naming)

namespace pumice::capi {

/// For the exception that is being handled. It keeps the message for pumice_last_error.
pumice_status status_of_exception() noexcept;

pumice_status attempt(const auto& work) noexcept {
  try {
    work();
    return PUMICE_OK;
  } catch (...) {
    return status_of_exception();
  }
}

/// Throws InputError for a null pointer.
template <typename T>
T* given(T* pointer, std::string_view name) {
  require<InputError>(pointer != nullptr, "the argument `{}` is NULL", name);
  return pointer;
}

/// Gives the caller a new handle to what `make` returns, or else null.
template <typename Handle>
pumice_status create(Handle** result, const auto& make) noexcept {
  return attempt([&] {
    require<InputError>(result != nullptr, "the place for the result is NULL");
    *result = nullptr;
    *result = new Handle{make()};  // NOLINT(bugprone-unhandled-exception-at-new): `attempt` handles it
  });
}

/// A DLL's static destructors may call this after Windows has killed a thread that held a lock which it would take.
void release(auto* handle) {
  if (!os::were_other_threads_killed()) delete handle;
}

std::span<const std::byte> bytes_at(const void* data, size_t size);
HostView view_of(const pumice_tensor& tensor);

}  // namespace pumice::capi
