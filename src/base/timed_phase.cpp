// Debug messages that say where the time of a load goes.
#include "base/timed_phase.hpp"

#include <fmt/format.h>

#include "base/log.hpp"

namespace pumice {

TimedPhase::~TimedPhase() {
  const std::chrono::duration<double, std::milli> taken = std::chrono::steady_clock::now() - start_;
  if (taken.count() < 1 || !is_logged(LogLevel::kDebug)) return;
  try {
    log_message(LogLevel::kDebug, fmt::format("{} took {:.1f} ms", name_, taken.count()));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a message is not worth ending the process for
  }
}

}  // namespace pumice
