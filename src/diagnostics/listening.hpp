// How the command hears what the library is doing.
#pragma once

#include <string_view>

#include "pumice/log.hpp"

namespace pumice::diagnostics {

/// Calls `set_log_callback` and `watch_phases` inside the shared library. The command also links the lower layers
/// statically, so a direct call would reach only its own copies of them.
PUMICE_API void listen(LogCallback on_warning, void (*on_phase)(std::string_view));

}  // namespace pumice::diagnostics
