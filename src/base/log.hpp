// Sending messages to the user's log callback.
#pragma once

#include <string_view>

#include "pumice/log.hpp"

namespace pumice {

/// Whether anyone listens at `level`, for messages that are costly to make.
bool is_logged(LogLevel level);
void log_message(LogLevel level, std::string_view message);

}  // namespace pumice
