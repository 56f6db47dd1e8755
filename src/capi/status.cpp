// The C interface's errors, messages and cancelling.
#include <algorithm>
#include <array>

#include "base/activity.hpp"
#include "capi/handles.hpp"

namespace pumice::capi {
namespace {

// Not a string: this needs no memory when there is none, and no destructor, so exit handlers can still use it.
thread_local std::array<char, 4096> last_error = {};

pumice_status report(pumice_status status, std::string_view message) {
  last_error[message.copy(last_error.data(), last_error.size() - 1)] = '\0';
  return status;
}

}  // namespace

pumice_status status_of_exception() noexcept {
  try {
    throw;
  } catch (const ModelError& error) {
    return report(PUMICE_MODEL_ERROR, error.what());
  } catch (const InputError& error) {
    return report(PUMICE_INPUT_ERROR, error.what());
  } catch (const UnsupportedError& error) {
    return report(PUMICE_UNSUPPORTED_ERROR, error.what());
  } catch (const DeviceError& error) {
    constexpr std::array kStatuses = {PUMICE_DEVICE_MISSING, PUMICE_OUT_OF_MEMORY, PUMICE_DEVICE_LOST};  // by Reason
    return report(kStatuses[static_cast<size_t>(error.reason())], error.what());
  } catch (const Cancelled& error) {
    return report(PUMICE_CANCELLED, error.what());
  } catch (const std::bad_alloc&) {
    return report(PUMICE_OUT_OF_MEMORY, "the host is out of memory");
  } catch (const std::exception& error) {
    return report(PUMICE_ERROR, error.what());
  } catch (...) {
    return report(PUMICE_ERROR, "a callback threw an exception");
  }
}

}  // namespace pumice::capi

using namespace pumice;
using namespace pumice::capi;

const char* pumice_last_error() { return last_error.data(); }
const char* pumice_version() { return PUMICE_VERSION; }

pumice_status pumice_set_log_callback(pumice_log_callback callback, void* context, pumice_log_level lowest) {
  return attempt([&] {
    const auto forward = [=](LogLevel level, std::string_view message) {
      callback(context, level == LogLevel::kDebug ? PUMICE_LOG_DEBUG : PUMICE_LOG_WARNING,
               std::string(message).c_str());
    };
    require<InputError>(lowest == PUMICE_LOG_DEBUG || lowest == PUMICE_LOG_WARNING, "{} is no log level", lowest);
    set_log_callback(callback != nullptr ? forward : LogCallback(),
                     lowest == PUMICE_LOG_DEBUG ? LogLevel::kDebug : LogLevel::kWarning);
  });
}

pumice_status pumice_token_create(pumice_token** token) {
  return create(token, [] { return std::stop_source(); });
}

void pumice_token_cancel(pumice_token* token) {
  if (token != nullptr) token->source.request_stop();
}

void pumice_token_release(pumice_token* token) { delete token; }
