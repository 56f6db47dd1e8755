// Where the library's messages go. It prints nothing by itself.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "pumice/export.hpp"

namespace pumice {

enum class LogLevel : uint8_t { kDebug, kWarning };

using LogCallback = std::function<void(LogLevel, std::string_view)>;

/// Sends messages of `lowest` level and above to `callback`, which any thread may call. An empty one drops them.
PUMICE_API void set_log_callback(LogCallback callback, LogLevel lowest = LogLevel::kWarning);

}  // namespace pumice
