// How the command hears what the library is doing.
#include "diagnostics/listening.hpp"

#include <utility>

#include "base/timed_phase.hpp"

namespace pumice::diagnostics {

void listen(LogCallback on_warning, void (*on_phase)(std::string_view)) {
  set_log_callback(std::move(on_warning));
  watch_phases(on_phase);
}

}  // namespace pumice::diagnostics
